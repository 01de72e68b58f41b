"""The harness on Llama blocks: the family's usual mistakes, its starters, and its keys."""

import json
from dataclasses import replace

import pytest
import torch

import gpt2block
from gpt2block.cli.main import main
from gpt2block.core.family import BLOCK, FUSIONS, SWAPS
from gpt2block.core.fusions import identifier
from gpt2block.models.checkpoints.locate import random_model
from gpt2block.results.job import Variant
from gpt2block.user_kernels.files import locate
from gpt2block.user_kernels.starters import starter
from tests.llama.layers import TINY, new_model

RAGGED = {kind: random_model(48, 6, kind, kv_heads=2, head_dim=12, inner=40) for kind in ("llama", "qwen2", "qwen3")}
MISTAKES = {  # the stage, a right piece of its starter, and what stands in its place
    "interleaved RoPE": ("qkv", ".chunk(2, -1)", ".unflatten(-1, (-1, 2)).unbind(-1)"),
    "positions count from 1": ("qkv", "positions[:, None, None]", "(positions + 1)[:, None, None]"),
    "no norm of the heads": ("qkv", "heads if norm is None", "heads if True"),
    "the wrong KV head": ("attention", "k.repeat_interleave(group, 2)", "k.repeat(1, 1, group, 1)"),
    "gate and up swapped": ("mlp", "gate_weight, up_weight, down", "up_weight, gate_weight, down"),
    "a mean subtracted": ("layernorm", "x.to(torch.float32)", "x.float() - x.float().mean(-1, keepdim=True)"),
}


@pytest.fixture
def verdict_on(tmp_path, monkeypatch, make_job, run_here):
    monkeypatch.chdir(tmp_path)

    def run(key, text, name="mine.py", kind="qwen3", context=0, **options):
        (tmp_path / name).write_text(text)
        variant = Variant(name, locate(key, name)) if key == BLOCK else Variant(name, "eager", {key: locate(key, name)})
        job = make_job(variant, model=RAGGED[kind], **options)
        return run_here(replace(job, case=replace(job.case, context=context)))[name]

    return run


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_usual_mistake_fails_at_its_stage(mistake, verdict_on):
    stage, right, wrong = MISTAKES[mistake]
    text = starter(stage, "torch", "llama")
    assert text.count(right) == 1
    run = verdict_on(stage, text.replace(right, wrong), dtype="bf16")
    assert (run.verdict, run.failed_stage) == ("fail", stage)


def test_a_position_that_is_off_by_one_only_behind_a_cache_fails(verdict_on):
    text = starter("qkv", "torch", "llama")
    assert verdict_on("qkv", text, dtype="bf16", seq=1, context=200).verdict == "pass"
    wrong = text.replace("positions[:, None, None]", "(positions - (positions[0] > 0).int())[:, None, None]")
    run = verdict_on("qkv", wrong, "wrong.py", dtype="bf16", seq=1, context=200)
    assert (run.verdict, run.failed_stage) == ("fail", "qkv")


@pytest.mark.parametrize("lang", ["torch", "triton"])
@pytest.mark.parametrize("key", [*SWAPS, BLOCK])
def test_a_starter_is_right_on_the_cpu(key, lang, verdict_on):
    run = verdict_on(key, starter(key, lang, "llama"), kind="qwen2" if "+" in key else "qwen3", seq=9)
    assert run.verdict == "pass", run.reason


@pytest.mark.parametrize("key", FUSIONS)
def test_a_fusions_triton_starter_can_be_tuned(key, tmp_path):
    (file := tmp_path / "mine.py").write_text(starter(key, "triton", "llama"))
    layer, x = new_model(TINY[1]).model.layers[0], torch.randn(1, 5, TINY[1].width)
    block = gpt2block.from_hf(layer, "eager", params={key: {"block_m": 16}}, **{identifier(key): file})
    torch.testing.assert_close(block(x), gpt2block.from_hf(layer, "eager")(x), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("lang", ["triton", "cuda"])
@pytest.mark.parametrize("key", [*SWAPS, BLOCK])
def test_a_starter_is_right_and_timed_on_a_gpu(key, lang, verdict_on):
    name, kind = "mine.cu" if lang == "cuda" else "mine.py", "qwen2" if "+" in key else "qwen3"
    run = verdict_on(key, starter(key, lang, "llama"), name, kind, gpu=True, dtype="bf16", timed=True, batch=2)
    assert (run.verdict, run.timing) == ("pass", "graph"), run.reason


@pytest.mark.parametrize(("seq", "context", "padding"), [(9, 0, 0), (9, 20, 0.3), (1, 20, 0)])
@pytest.mark.parametrize("kind", RAGGED)
def test_the_implementations_pass_the_thorough_verdict(kind, seq, context, padding, make_job, run_here):
    job = make_job("eager", "hf", model=RAGGED[kind], batch=2, seq=seq, thorough=True)
    runs = run_here(replace(job, case=replace(job.case, context=context, padding=padding)))
    assert {run.verdict for run in runs.values()} == {"pass"}, [run.reason for run in runs.values()]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "matmul", "seq", "context", "padding"),
    [("llama", None, 300, 0, 0), ("qwen2", None, 1, 500, 0), ("qwen3", None, 70, 30, 0.3), ("llama", "fp8", 300, 0, 0)],
)
def test_every_implementation_is_verified_and_timed_on_a_card(kind, matmul, seq, context, padding, make_job, run_here):
    impls = "fused", "cuda", "triton", "libs", "eager"
    job = make_job(
        *impls, model=random_model(512, 8, kind), batch=2, seq=seq, dtype="bf16", matmul=matmul, gpu=True, timed=True
    )
    runs = run_here(replace(job, case=replace(job.case, context=context, padding=padding)))
    assert {(run.verdict, run.timing) for run in runs.values()} == {("pass", "graph")}, [
        run.reason for run in runs.values()
    ]


def test_the_keys_size_a_random_block_whose_result_is_stored_and_reported(tmp_path):
    command = f"family=qwen2 width=48 heads=6 kv_heads=3 head_dim=8 inner=40 seq=9 gpu=cpu out={tmp_path / 'run'}"
    assert main(command.split()) == 0
    stored = json.dumps(json.loads((tmp_path / "run/result.json").read_text()))
    assert '"num_key_value_heads": 3' in stored and '"model_type": "qwen2"' in stored
    assert main(["task=report", f"runs={tmp_path / 'run'}", f"out={tmp_path / 'report'}"]) == 0


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("family=llama width=96 heads=6 kv_heads=4", "kv_heads=4 does not divide heads=6"),
        ("family=lama", "llama"),
        ("family=gpt2 width=128 kv_heads=1", "kv_heads"),
        ("family=llama task=new stage=solve", "llama"),
    ],
)
def test_wrong_keys_are_refused_with_the_cause(command, said, capsys):
    assert main([*command.split(), "gpu=cpu"]) == 2
    assert said in capsys.readouterr().err
