"""The Blackwell kernels on an H100, over the model. `tests/impls/cases.py` gives them every kernel's tests too."""

import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gpt2block
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.impls._portable_cuda import CSRC
from gpt2block.results.job import Model
from tests.blackwell.faults import FAULTS
from tests.impls.cases import TCGEN05, each, either_mask
from tests.impls.masked import by_definition, check_call, counts
from tests.impls.reference import assert_block_right, assert_right

pytestmark = [pytest.mark.hopper, pytest.mark.tcgen05_model]
STAGED = [case for case in TCGEN05 if case.impl.startswith("cuda")]
FUSED = [case for case in TCGEN05 if case.impl.startswith("fused")]


@pytest.mark.parametrize(
    ("batch", "seq", "context", "padding"), [(1, 1024, 0, 0), (8, 1024, 0, 0), (3, 333, 0, 0.3), (2, 130, 700, 0.2)]
)
@each(TCGEN05)
def test_the_ordinary_verdict_passes_and_has_no_time(case, make_job, run_here, batch, seq, context, padding):
    job = make_job(
        case.impl,
        dtype=case.dtype,
        matmul=case.matmul,
        batch=batch,
        seq=seq,
        gpu=True,
        model=Model("random", GPT2Architecture()),
    )
    run = run_here(replace(job, case=replace(job.case, context=context, padding=padding)))[case.impl]
    assert (run.verdict, run.time) == ("pass", None), run.reason
    assert set(case.block().stages.values()) == {case.impl}


@each(TCGEN05)
def test_shapes_between_the_presets(case):
    draw = random.Random(0)
    for _ in range(20):
        width, batch = draw.choice([64, 192, 768, 1024, 1280, 1600]), draw.choice([1, 1, 2, 5, 33])
        seq, causal = round((4000 / batch) ** draw.random()), draw.random() < 0.7
        x = case.normal(batch, seq, width)
        assert_block_right(case.block(width, 64, causal)(x), x, case.source(width), case.matmul, causal)


@either_mask
@each(FUSED)
def test_random_caches_and_padding(case, causal):
    draw = random.Random(causal)
    for _ in range(20):
        batch, seq = draw.choice([1, 2, 5, 14]), draw.choice([1, 9, 64, 65, 128, 129, 300])
        capacity = seq + draw.choice([0, 1, 127, 128, 700])
        past = [draw.choice([0, capacity - seq, draw.randint(0, capacity - seq)]) for _ in range(batch)]
        start = [draw.choice([0, draw.randint(0, first + seq)]) for first in past] if draw.random() < 0.7 else None
        length = [draw.randint(0, first + seq) for first in past] if draw.random() < 0.4 else None
        check_call(case, seq, past, capacity, start=start, length=length, causal=causal)


@either_mask
@pytest.mark.parametrize("scale", [0.125, 3.0], ids=["flat", "rescaled"])
@each(STAGED)
def test_attention_with_empty_tiles_between_full_ones(case, scale, causal):
    start, length = [0, 1, 127, 128, 129, 400, 600, 250], [600, 599, 128, 512, 385, 600, 600, 100]
    q, k, v = (case.normal(8, 600, 12, 64, seed=seed) for seed in range(3))  # several tiles for each CTA
    for row, (first, end) in enumerate(zip(start, length, strict=True)):
        k[row, :first] = k[row, end:] = v[row, :first] = v[row, end:] = torch.nan
    got = case.run_stage("attention", q, k, v, causal, scale, start=counts(case, start), length=counts(case, length))
    assert_right(got, by_definition, (q, k, v, causal, scale, [0] * 8, start, length), case.matmul)


@pytest.mark.parametrize(
    "params",
    [
        {"qkv": {"block_m": 256, "block_n": 96}, "proj": {"block_n": 128, "split_k": 4}},
        {"proj": {"block_n": 256}, "mlp": {"block_m": 256, "block_n": 224}},
    ],
    ids="+".join,
)
@each(FUSED[:1])
def test_tunables(case, params):
    source, x = case.source(1600), case.normal(3, 701, 1600)  # several tiles for each cluster, and ragged edges
    block = gpt2block.from_hf(source, case.impl, params=params)
    assert_block_right(block(x), x, source, case.matmul)
    assert set(block.stages.values()) == {case.impl}


SEEDED = """
import sys, torch
from pathlib import Path
from gpt2block.impls import eager
from tests.blackwell import on_hopper
staged, _ = on_hopper.implementations("seeded", on_hopper.kernels(sys.argv[1], Path(sys.argv[2], "sm100")))
normal = lambda *shape: torch.randn(shape, device="cuda").bfloat16()
if sys.argv[3] == "qkv":
    args, tunables = (normal(4096, 1024), normal(1024, 512) / 32, normal(512)), {"block_n": 32}
else:
    args, tunables = (*normal(3, 1, 600, 2, 64), True, 0.125), {}
want = getattr(eager, sys.argv[3])(*args)
got = [staged.functions[sys.argv[3]].call(*args, **tunables) for _ in range(2)]
print("right" if all(torch.allclose(each, want, atol=0.1) for each in got) else "wrong")
"""


def outcome(csrc, schedule, stage):
    """In a process of its own, since a failed assertion ends its CUDA context."""
    command = [sys.executable, "-c", SEEDED, schedule, csrc, stage]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=600)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("fault", "schedule", "stage", "said"),
    [
        ("reads early", "late", "qkv", "wrong|Assertion"),
        ("hands back early", "early", "qkv", "wrong"),
        ("frees a stage early", "late", "qkv", "wrong"),
        ("adds to old data", "late", "qkv", "wrong"),
        ("another warp's lanes", "early", "qkv", "another warp's lanes"),
        ("never frees", "early", "qkv", "left allocated"),
        ("wrong stride", "early", "qkv", "wrong"),
        ("P is not waited for", "late", "attention", "waits for its stores|freed under a store"),
        ("P from the wrong buffer", "early", "attention", "wrong"),
    ],
)
def test_the_model_finds_a_seeded_fault(tmp_path, fault, schedule, stage, said):
    text = outcome(FAULTS[fault].seeded_in(tmp_path), schedule, stage)
    assert re.search(said, text), text[-2000:]


@pytest.mark.parametrize(("schedule", "stage"), [("late", "qkv"), ("early", "qkv"), ("late", "attention")])
def test_the_same_calls_are_right_without_a_fault(schedule, stage):
    assert outcome(CSRC, schedule, stage).splitlines()[0] == "right"
