"""One attempt after another, served in this process as a warm worker serves them."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.native import library
from gpt2block.results.job import Model, Variant
from gpt2block.user_kernels import imports
from gpt2block.user_kernels.files import locate
from gpt2block.worker import resident
from gpt2block.worker.benchmark import BenchmarkRequest
from gpt2block.worker.kept import Kept
from gpt2block.worker.messages import Progress

RIGHT = "import torch\ndef qkv(x, weight, bias):\n    return torch.addmm(bias, x, weight)\n"
WRONG = RIGHT.replace("(bias, x", "(0 * bias, x")
SMALL = Model("random", GPT2Architecture(64, 2))


class Bench:
    def __init__(self, make_job):
        self._make_job = make_job
        self.messages = []
        self.worker = resident.Resident(self.messages.append)

    def attempt(self, text, *baselines, **changes):
        """The candidate's run."""
        Path("mine.py").write_text(text)
        self.messages.clear()
        variant = Variant("mine", "eager", {"qkv": locate("qkv", "mine.py")})
        request = BenchmarkRequest(self._make_job(variant, *baselines, **{"seq": 17, "model": SMALL, **changes}))
        self.idle = self.worker.serve(request)
        self.runs = request.runs
        return self.runs["mine"]

    @property
    def steps(self):
        return [(message.text, message.owner) for message in self.messages if isinstance(message, Progress)]


@pytest.fixture
def bench(make_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports.forget()  # what other tests have loaded
    gc.freeze()  # as a worker does, or each collection goes through all of PyTorch
    yield Bench(make_job)
    gc.unfreeze()


def test_a_baseline_is_verified_once_and_still_timed_in_turn_with_the_candidate(bench):
    bench.attempt(RIGHT, "hf", timed=True)
    assert {("Making random weights", None), ("Verifying hf", "hf")} <= set(bench.steps)
    first, blocks = bench.runs["hf"], list(*bench.worker._kept.copies.blocks.values())
    assert bench.attempt(RIGHT, "hf", timed=True).time
    assert not {("Making random weights", None), ("Verifying hf", "hf")} & set(bench.steps)
    assert [owner for text, owner in bench.steps if text == "Timing the block"][:4] == ["mine", "hf", "hf", "mine"]
    assert bench.runs["hf"].check == first.check
    assert bench.runs["hf"].time.samples_us != first.time.samples_us
    assert list(bench.worker._kept.copies.blocks.values()) == [blocks] != [[]]
    assert bench.idle.unfit is None


def test_a_warm_verdict_is_that_of_a_new_worker(bench, make_job):
    assert bench.attempt(RIGHT).verdict == "pass"
    warm, cold = bench.attempt(WRONG), Bench(make_job).attempt(WRONG)
    assert (warm.verdict, warm.reason, warm.check) == ("fail", cold.reason, cold.check)


def test_an_unwritten_output_does_not_pass_on_what_the_last_attempt_left(bench):
    """Only the span's guarded call is sure to read NaN. The block's error depends on what the allocator hands out."""
    assert bench.attempt(RIGHT).verdict == "pass"
    run = bench.attempt(RIGHT.replace("torch.addmm(bias, x, weight)", "x.new_empty(len(x), 192)"))
    assert (run.verdict, run.reason) == (
        "fail",
        "In qkv, the output is NaN or infinite at row 0, token 0 of the probe.",
    )


@pytest.mark.parametrize("change", [{"seq": 19}, {"seed": 1}, {"causal": False}, {"trials": "shape"}])
def test_another_case_gets_trials_and_verdicts_of_its_own(bench, change):
    bench.attempt(RIGHT, "hf")
    bench.attempt(RIGHT, "hf", **change)
    assert {("Making random weights", None), ("Verifying hf", "hf")} <= set(bench.steps)


def test_a_rewritten_checkpoint_is_read_again(make_job, tmp_path):
    job, kept = make_job("eager", model=replace(SMALL, folder=tmp_path)), Kept()
    (tmp_path / "model.safetensors").write_text("old")
    kept.turn_to(job)
    kept.trials = "read"
    kept.turn_to(job)
    assert kept.trials == "read"
    (tmp_path / "model.safetensors").write_text("newer")
    kept.turn_to(job)
    assert kept.trials is None


def test_a_syntax_error_shows_its_own_line_and_the_next_attempt_passes(bench):
    bench.attempt(RIGHT)
    assert bench.attempt(RIGHT.replace("bias):", "bias)")).reason.endswith("def qkv(x, weight, bias)")
    assert bench.attempt(RIGHT).verdict == "pass"


def test_globals_of_the_file_and_its_modules_start_afresh(bench, tmp_path):
    (tmp_path / "shared").mkdir()
    for file in ("beside.py", "shared/elsewhere.py"):
        (tmp_path / file).write_text("loads = []\n")
    text = (
        f"import sys; sys.path.append({str(tmp_path / 'shared')!r})\nimport beside, elsewhere\n"
        "assert not beside.loads and not elsewhere.loads\nbeside.loads.append(1); elsewhere.loads.append(1)\n"
        f"print('loaded', file=open('log', 'a'), flush=True)\n{RIGHT}"
    )
    assert [bench.attempt(text).reason for _ in range(2)] == [None, None]
    assert Path("log").read_text() == "loaded\nloaded\n"
    assert bench.idle.imported == (tmp_path / "shared/elsewhere.py",)


@pytest.mark.parametrize("text", [RIGHT, WRONG, f"{RIGHT}raise KeyError"])
def test_nothing_of_an_attempt_stays_alive(bench, monkeypatch, text):
    monkeypatch.setattr(sys, "seen", seen := weakref.WeakSet(), raising=False)
    bench.attempt(f"import sys, torch\nTABLE = torch.ones(9)\nsys.seen.add(TABLE)\n{text}", "eager", timed=True)
    assert not seen


def test_a_change_to_pytorch_itself_ends_the_worker(bench, monkeypatch):
    monkeypatch.setattr(F, "silu", F.silu)
    bench.attempt(f"{RIGHT}torch.nn.functional.silu = torch.relu\n")
    assert bench.idle.unfit == "torch.nn.functional.silu was assigned to"
    bench.attempt(f"{RIGHT}torch.library.custom_op\n")
    assert bench.idle.unfit == "mine.py registers operators with PyTorch"


def test_a_stray_write_into_an_answer_ends_the_worker(bench):
    bench.attempt(RIGHT)
    bench.worker._kept.trials.probes[0].expect(("qkv",)).value_out.unit[0, 3] *= 1000
    bench.attempt(RIGHT)
    assert "wrote outside" in bench.idle.unfit


def test_a_leak_ends_the_worker(bench, monkeypatch):
    monkeypatch.setattr(resident, "MOST_GROWTH", 10**7)
    bench.attempt(RIGHT)
    leaked = torch.ones(10**8)  # more than what earlier tests have left for the collector
    bench.attempt(RIGHT)
    assert "has grown" in bench.idle.unfit
    del leaked


def test_what_others_take_of_the_card_between_attempts_is_no_leak(bench, monkeypatch):
    readings = iter([0, 1, 9, 9, 9, 12])  # in GiB, before and after each attempt
    monkeypatch.setattr(resident, "used_on_card", lambda: next(readings) * 2**30)
    for _ in range(2):
        bench.attempt(RIGHT)
        assert not bench.idle.unfit
    bench.attempt(RIGHT)
    assert "has grown" in bench.idle.unfit


def test_a_forgotten_library_starts_with_fresh_static_variables(tmp_path):
    (tmp_path / "count.c").write_text("static int calls; int count(void) { return ++calls; }")
    subprocess.run(["cc", "-shared", "-fPIC", "count.c", "-o", "count.so"], cwd=tmp_path, check=True)
    for _ in range(3):
        assert [library.open_library(tmp_path / "count.so").count() for _ in range(2)] == [1, 2]
        library.forget()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["count.c", "count.so"]
