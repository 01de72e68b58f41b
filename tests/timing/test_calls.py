"""Timed calls that repack their weights."""

from dataclasses import replace

import pytest
import torch

from gpt2block.core.cpu_fp16 import fp16_gemms
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.impls import eager
from gpt2block.results.job import Model
from gpt2block.timing.timers import ON_CPU


@pytest.fixture
def leetgpu(make_job):
    def make(*variants, **changes):
        job = make_job(*variants, matmul="fp16", causal=False, timed=True, **changes)
        return replace(job, case=replace(job.case, repack=True))

    return make


def qkv(x, weight, bias, packed):
    return eager.qkv(x, packed, bias)


def test_every_timed_call_repacks(leetgpu, own_kernels, run_here):
    packs = []
    own_kernels(qkv=qkv, pack_qkv=lambda weight, bias: packs.append(None) or weight.clone())
    job = leetgpu("own", "hf")
    assert all(run.time and all(span.time for span in run.spans) for run in run_here(job).values())
    repacked = len(packs)
    packs.clear()
    run_here(replace(job, case=replace(job.case, repack=False)))
    assert repacked - len(packs) > ON_CPU.rounds


def test_weights_remembered_by_address_fail_and_harm_no_other(leetgpu, own_kernels, run_here):
    kept = {}
    own_kernels(qkv=qkv, pack_qkv=lambda weight, bias: kept.setdefault(weight.data_ptr(), (weight.clone(), weight))[0])
    runs = run_here(leetgpu("own", "eager"))
    assert (runs["own"].verdict, runs["own"].time) == ("fail", None)
    assert runs["own"].reason.startswith("With new weights at the same address")
    assert runs["eager"].time


def test_fp16_gemms_on_a_cpu_round_their_operands_and_their_result():
    x, weight = torch.tensor([[1 + 2**-12, 1, 2**-13]]), torch.tensor([[1.0, 1], [-1, 0], [0, 1]])
    with fp16_gemms(x.device, wanted=True):
        got = torch.addmm(torch.zeros(2), x, weight)
    assert got.dtype == torch.float16 and got.tolist() == [[0, 1]]


@pytest.mark.gpu
def test_repacking_is_captured_in_the_graph(leetgpu, own_kernels, run_here):
    captured = []

    def pack_qkv(weight, bias):
        captured.append(torch.cuda.is_current_stream_capturing())
        return weight.clone()

    own_kernels(qkv=qkv, pack_qkv=pack_qkv)
    names = "own", "fused", "libs", "cuda", "triton", "eager"
    runs = run_here(leetgpu(*names, seq=1024, gpu=True, model=Model("random", GPT2Architecture())))
    assert {name: (run.reason, run.timing) for name, run in runs.items()} == dict.fromkeys(names, (None, "graph"))
    assert any(captured)
