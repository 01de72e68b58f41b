"""Blocks in CUDA graphs, on several streams and on a card that is partly taken. Each must give a plain call's bits."""

import pytest
import torch
import triton
import triton.language as tl

from tests.impls.cases import GPU, each

ONE_PRECISION = [case for case in GPU if case.dtype == "bf16" or case.impl == "cuda_fp32"]


def thrice(block, x):
    """Back to back, so that with dependent launch a block starts while the one before it is still writing."""
    return block(block(block(x)))


def thrice_with_pauses(block, x):
    for _ in range(3):
        x = block(x)
        torch.cuda.synchronize()
    return x


@pytest.mark.parametrize("seq", [17, 1023])
@each(GPU)
def test_a_graph_replays_on_new_input(case, seq):
    x, block = case.normal(1, seq, case.width), case.block()
    block(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = thrice(block, x)
    for seed in range(1, 4):
        x.copy_(case.normal(*x.shape, seed=seed))
        out.fill_(float("nan"))
        graph.replay()
        assert torch.equal(out, thrice_with_pauses(block, x))


@each(ONE_PRECISION)
def test_two_streams_at_once(case):
    block, inputs = case.block(), [case.normal(1, 1023, case.width, seed=seed) for seed in range(2)]
    wanted = [thrice_with_pauses(block, x) for x in inputs]
    outputs = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)  # holds the stream until the host has queued both
            outputs.append(thrice(block, x.clone()))  # a kernel on another stream would read the clone too early
    torch.cuda.synchronize()
    assert all(map(torch.equal, outputs, wanted))


@triton.jit
def occupy(nanoseconds):
    deadline = tl.extra.cuda.globaltimer() + nanoseconds
    while tl.extra.cuda.globaltimer() < deadline:
        pass


@pytest.mark.parametrize("free", [114, 8])
@each(ONE_PRECISION)
def test_a_card_with_fewer_free_multiprocessors(case, free):
    taken = torch.cuda.get_device_properties().multi_processor_count - free
    if taken <= 0:
        pytest.skip(f"the card has no more than {free} multiprocessors")
    x, block = case.normal(1, 1023, case.width), case.block()
    want = thrice_with_pauses(block, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy[(taken,)](20_000_000, num_warps=32)  # 1,024 threads leave too few registers for a large tile
    with torch.cuda.stream(torch.cuda.Stream()):
        got = thrice(block, x)
    torch.cuda.synchronize()
    assert torch.equal(got, want)
