"""fused's two ways to decode. tests/core/test_masking.py checks them like every implementation."""

import ctypes

import pytest
import torch

from gpt2block.core.impl import CudaUnit
from gpt2block.impls.fused.decode import MOST_ROWS
from gpt2block.native import nvcc
from tests.impls.cases import Case, each
from tests.impls.masked import block_by_definition, check_call, counts, new_cache
from tests.impls.reference import assert_right, new_hf_block, parameters

pytestmark = pytest.mark.hopper

FUSED, SINGLE = (Case("fused", "bf16", "bf16", "cuda", launch) for launch in ("auto", "single"))
either_launch = each([FUSED, SINGLE])

LATE_WRITER = """
__global__ void late(int* to, int value) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long until = clock64() + 20'000'000; clock64() < until;) {}
  *to = value;
}
extern "C" void write_late(int* to, int value, cudaStream_t stream) { late<<<1, 1, 0, stream>>>(to, value); }
"""


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def step(block, batch=1, seed=0):
    x = FUSED.normal(batch, 1, 768, seed=seed)
    kv = new_cache(FUSED, [1023] * batch, 1024)
    past = counts(FUSED, [1023] * batch)
    return lambda: block(x, kv=kv, past=past)


def test_one_token_is_one_launch_if_asked_and_otherwise_the_chain():
    (name,) = kernels_of(step(SINGLE.block()))
    assert "decode_block" in name
    names = kernels_of(step(FUSED.block()))
    assert ["SkinnyGemm" in name for name in names] == [True, False, True, True, True]
    assert "DecodeAttention" in names[1]
    assert names == kernels_of(step(Case("fused", "bf16", "bf16", "cuda", "chain").block()))


def test_counts_and_keys_that_the_kernel_before_has_written():
    """Attention starts several kernels early, and must not trust what it saw then."""
    block, x = FUSED.block(), FUSED.normal(2, 1, 768)
    kv = [FUSED.normal(2, 12, 512, 64, seed=seed) for seed in (1, 2)]
    past = counts(FUSED, [3, 400])
    block(x, kv=kv, past=past)
    before = [tensor.clone() for tensor in kv]

    def decode(between):
        outputs = [x]
        for _ in range(40):
            outputs.append(block(outputs[-1], kv=kv, past=past))
            between()
            if len(outputs) % 2:
                past.add_(1)
        return torch.stack(outputs)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = decode(lambda: None)
    graph.replay()
    past.copy_(counts(FUSED, [3, 400]))
    for tensor, old in zip(kv, before, strict=True):
        tensor.copy_(old)
    assert torch.equal(got, decode(torch.cuda.synchronize))


def test_a_guess_of_the_counts_that_is_stale(tmp_path):
    """A kernel lets its successors start, and only much later changes `past`."""
    (tmp_path / "late.cu").write_text(LATE_WRITER)
    late = ctypes.CDLL(str(nvcc.build([CudaUnit(tmp_path / "late.cu", 90)]))).write_late
    late.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
    for seq, stale, fresh in ((1, 900, 17), (1, -5, 700), (3, 0, 1000), (20, 30, 500)):
        block, x = FUSED.block(), FUSED.normal(1, seq, 768)
        kv, past = new_cache(FUSED, [fresh], 1024), counts(FUSED, [stale])
        want = block(x, kv=kv, past=counts(FUSED, [fresh]))
        late(past.data_ptr(), fresh, torch.cuda.current_stream().cuda_stream)
        assert torch.equal(block(x, kv=kv, past=past), want)


@pytest.mark.parametrize("batch", [1, 2, 5, 9, 32, 33, MOST_ROWS, MOST_ROWS + 1])
@either_launch
def test_any_batch(case, batch):
    past = [(1500 - 97 * row) % 1501 for row in range(batch)]
    check_call(case, 1, past, 1501)
    check_call(case, 1, past, 1501, start=[row * 31 % 200 for row in range(batch)], length=[1400] * batch)


@pytest.mark.parametrize("batch", [2, 11])
@pytest.mark.parametrize(("width", "inner"), [(64, 64), (192, 4096), (1024, None), (1280, None), (1600, None)])
@either_launch
def test_any_width(case, width, inner, batch):
    source = new_hf_block(width, width // 64, "bf16", "cuda", n_inner=inner)
    past = [299 - 20 * row for row in range(batch)]
    x, kv = case.normal(batch, 1, width), [case.normal(batch, width // 64, 300, 64, seed=seed) for seed in (1, 2)]
    before = [tensor.clone() for tensor in kv]
    got = case.build(source)(x, kv=kv, past=counts(case, past))

    def definition(*tensors, matmul=None):
        positions = {"past": past, "starts": [0] * batch, "ends": [first + 1 for first in past]}
        return block_by_definition(*tensors, causal=True, matmul=matmul, **positions)

    assert_right(got, definition, (x, *before, *parameters(source)), "bf16", residual=x)


@pytest.mark.parametrize("batch", [1, 32])
@either_launch
def test_ten_thousand_replays_give_the_same_bits(case, batch):
    ours, other = step(case.block(), batch), step(case.block(), batch, seed=1)
    want, differs = ours(), torch.zeros((), dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        other()  # leaves wrong values in the workspace, so that a read before its barrier shows
        differs |= (ours() != want).any()
    for _ in range(10_000):
        graph.replay()
    assert not differs


@pytest.mark.parametrize("batch", [2, 16])
@pytest.mark.parametrize("holder", ["x", "k", "v"])
@either_launch
def test_a_nan_with_the_bits_of_a_pending_word_stays_in_its_row(case, batch, holder):
    x, past = case.normal(batch, 1, 768), [500] * batch
    kv = new_cache(case, past, 1024)
    want = case.block()(x, kv=kv, past=counts(case, past))
    {"x": x, "k": kv[0], "v": kv[1]}[holder][0].view(torch.int16).fill_(-1)
    got = case.block()(x, kv=kv, past=counts(case, past))
    assert got[0].isnan().all() and torch.equal(got[1:], want[1:])


@pytest.mark.parametrize("batch", [1, 16])
@either_launch
def test_no_parameter_can_make_a_result_look_pending(case, batch):
    """A result with the sentinel's bits would be polled until the kernel traps."""
    source = new_hf_block(128, 2, "bf16", "cuda")
    x, kv = case.normal(batch, 1, 128), [case.normal(batch, 2, 512, 64, seed=seed) for seed in (1, 2)]
    for name, parameter in source.named_parameters():
        kept = parameter.detach().clone()
        parameter.data.view(torch.int16).fill_(-1)
        assert case.build(source)(x, kv=kv, past=counts(case, [500] * batch)).isnan().all(), name
        parameter.data.copy_(kept)


@either_launch
def test_many_streams_at_once(case):
    steps = [step(case.block(), seed=seed) for seed in range(4)]
    wanted, outputs = [call() for call in steps], []
    torch.cuda.synchronize()
    for call in steps:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # holds the stream until the host has queued them all
            outputs.append([call() for _ in range(12)])
    torch.cuda.synchronize()
    assert all(torch.equal(got, want) for some, want in zip(outputs, wanted, strict=True) for got in some)
