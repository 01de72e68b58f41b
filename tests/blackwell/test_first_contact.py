"""The check that the tcgen05 kernels get on a card that is new to them, and the way round them if it fails."""

import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gpt2block
from gpt2block.core import registry
from gpt2block.core.family import STAGES
from gpt2block.core.planner import assign
from gpt2block.impls import _first_contact, cuda, fused
from gpt2block.impls._architectures import BLACKWELL
from gpt2block.impls._first_contact import Outcome, outcome_of, probe
from gpt2block.user_kernels.load import load
from tests.blackwell import on_hopper
from tests.blackwell.faults import FAULTS
from tests.impls.reference import assert_block_right, hf_block, normal
from tests.tasks.build_task.specs import gpt2

B200 = gpt2(100, "bf16")


def owners(name, spec=B200):
    return assign(dict.fromkeys(STAGES, registry.load(name)), spec)


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Nothing is remembered. Gives the folder in which outcomes are kept."""
    in_cache = _first_contact.outcome_file
    monkeypatch.setattr(_first_contact, "_allowed", {})
    monkeypatch.setattr(_first_contact, "outcome_file", lambda *args: tmp_path / in_cache(*args).name)
    return tmp_path


@pytest.fixture
def card(monkeypatch, fresh):
    """A B200 that is not there, whose probe gives `outcome` and counts its `runs`."""
    fake = SimpleNamespace(uuid="first", outcome=Outcome(None), runs=0)

    def run_probe(*_):
        fake.runs += 1
        return fake.outcome

    monkeypatch.setattr(_first_contact, "card_for", lambda spec: 0)
    monkeypatch.setattr(_first_contact, "run_probe", run_probe)
    monkeypatch.setattr(_first_contact.nvcc, "compile_all", lambda units: [])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: fake)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA B200")
    return fake


def in_a_new_process(name, spec=B200):
    _first_contact._allowed.clear()
    return owners(name, spec)


def test_kernels_that_pass_are_used_and_checked_once_for_each_type_and_card(card, caplog):
    assert set(owners("cuda").values()) == {cuda.ON_BLACKWELL}
    assert set(in_a_new_process("fused").values()) == {fused.ON_BLACKWELL}
    assert (card.runs, caplog.messages) == (1, [])
    in_a_new_process("fused", gpt2(100, "fp16"))
    card.uuid = "second"
    in_a_new_process("fused")
    assert card.runs == 3


def test_another_build_is_checked_again(card, tmp_path):
    edited = replace(BLACKWELL, folder=FAULTS["wrong stride"].seeded_in(tmp_path) / "sm100")
    assert _first_contact.allows(BLACKWELL, B200) and _first_contact.allows(edited, B200)
    assert card.runs == 2


@pytest.mark.parametrize("name", ["cuda", "fused"])
def test_a_failure_is_remembered_and_told_in_every_process(card, caplog, fresh, name):
    card.outcome = Outcome("cuda on 1 × 128 × 64 hung")
    for _ in range(2):
        assert {impl.name for stage, impl in in_a_new_process(name).items() if stage != "layernorm"} == {"cuda_mma"}
    first, second = caplog.messages
    assert (card.runs, first) == (1, second)
    assert "FAILED THEIR CHECK on this NVIDIA B200: cuda on 1 × 128 × 64 hung." in first
    assert f"delete {next(fresh.glob('*.json'))}" in first


def test_a_probe_that_could_not_run_is_not_remembered(card, caplog):
    card.outcome = Outcome("out of memory", conclusive=False)
    assert owners("fused")["qkv"].name == "cuda_mma"
    assert "could not be checked on this NVIDIA B200: out of memory." in caplog.text
    card.outcome = Outcome(None)
    assert in_a_new_process("fused")["qkv"] is fused.ON_BLACKWELL


def test_a_damaged_outcome_is_checked_again(card, fresh):
    owners("cuda")
    next(fresh.glob("*.json")).write_text('{"fau')
    assert in_a_new_process("cuda")["qkv"] is cuda.ON_BLACKWELL
    assert card.runs == 2


def test_what_does_not_use_the_kernels_starts_no_check(card):
    assert owners("cuda", gpt2(100, "fp32"))["qkv"].name == "cuda_fp32"
    assert owners("fused", gpt2(100, "fp32"))["qkv"].name == "fused_triton"
    assert owners("fused", gpt2(90, "bf16"))["qkv"] is fused.IMPL
    assert card.runs == 0


@pytest.mark.parametrize(
    ("status", "output", "errors", "expected"),
    [
        (0, "trying: a\ntrying: b\npassed\n", "", Outcome(None)),
        (0, "trying: a\ntrying: b\nfault: gave 3 of 9 rows wrong\n", "", Outcome("b gave 3 of 9 rows wrong")),
        (-signal.SIGALRM, "trying: a\n", "", Outcome("a hung")),
        (-signal.SIGKILL, "trying: a\n", "", Outcome("it ended with status -9", conclusive=False)),
        (1, "", "Traceback\nRuntimeError: busy.\n", Outcome("RuntimeError: busy", conclusive=False)),
    ],
)
def test_the_probes_words_are_read(status, output, errors, expected):
    assert outcome_of(status, output, errors) == expected


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda want: want * 1.01, None),
        (lambda want: want.index_fill(0, torch.tensor([2]), torch.nan), "gave 1 of 8 rows wrong"),
        (lambda want: want.index_fill(1, torch.arange(32), 0), "gave 8 of 8 rows wrong"),
        (lambda want: want + torch.rand(()) / 100, "gave other bits the second time"),
    ],
)
def test_the_probe_judges_each_row(call, said):
    want = torch.randn(8, 1024, generator=torch.Generator().manual_seed(0))
    assert probe.fault_of(lambda: call(want), want, B200) == said


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("fault", "said"),
    [(None, None), ("V is K-major", "rows wrong"), ("attention traps", "failed: "), ("attention hangs", "hung")],
)
def test_on_a_card_a_seeded_fault_leaves_this_process_on_mma_sync(fresh, monkeypatch, caplog, fault, said):
    folder = FAULTS[fault].seeded_in(fresh) / "sm100" if fault else BLACKWELL.folder
    on_hopper.register(monkeypatch, on_hopper.implementations("new", on_hopper.kernels("late", folder, True)))
    load.cache_clear()
    source = hf_block(768, 12, "bf16", "cuda")
    block, x = gpt2block.from_hf(source, "fused_new"), normal(1, 200, 768, like=source.ln_1.weight)
    assert_block_right(block(x), x, source, "bf16")
    assert set(block.stages.values()) == {"cuda_mma" if fault else "fused_new"}, caplog.text
    assert ("FAILED THEIR CHECK" in caplog.text and said in caplog.text) if fault else not caplog.text, caplog.text
