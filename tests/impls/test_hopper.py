"""What only the Hopper kernels have: a choice of tiles, tunables, and the megakernel."""

import random

import pytest
import torch

import gpt2block
from gpt2block.core.errors import Unsupported
from gpt2block.impls import cuda
from tests.impls.cases import Case, each, either_mask
from tests.impls.masked import assert_by_definition, by_definition, check_call, counts, new_cache, same_bits
from tests.impls.reference import assert_block_right, assert_right, new_hf_block

pytestmark = pytest.mark.hopper

CUDA = Case("cuda", "bf16", "bf16", "cuda")
CHAIN, SINGLE = (Case("fused", "bf16", "bf16", "cuda", launch) for launch in ("chain", "single"))


@each([CUDA, CHAIN, SINGLE])
def test_shapes_between_the_presets(case):
    draw = random.Random(0)
    for _ in range(24):
        width, batch = draw.choice([64, 192, 768, 1024, 1280, 1600]), draw.choice([1, 1, 2, 5, 33])
        seq, causal = round((6000 / batch) ** draw.random()), draw.random() < 0.7
        x = case.normal(batch, seq, width)
        assert_block_right(case.block(width, 64, causal)(x), x, case.source(width), "bf16", causal)


@pytest.mark.parametrize("width", [64, 192, 768, 1024, 1280, 1600, 1792])
@each([CUDA, CHAIN, Case("fused", "fp16", "fp16", "cuda")])
def test_few_rows_on_either_side_of_the_skinny_tiles(case, width):
    for rows in (1, 7, 8, 9, 16, 17, 32, 33):
        x = case.normal(1, rows, width)
        assert_block_right(case.block(width, 64)(x), x, case.source(width), case.matmul)


@either_mask
@each([CUDA, CHAIN, Case("fused", "fp16", "fp16", "cuda")])
def test_random_caches_and_padding(case, causal):
    draw = random.Random(causal)
    for _ in range(30):
        batch, seq = draw.choice([1, 2, 5, 14]), draw.choice([1, 2, 8, 9, 64, 65, 128, 129, 300])
        capacity = seq + draw.choice([0, 1, 127, 128, 700])
        past = [draw.choice([0, capacity - seq, draw.randint(0, capacity - seq)]) for _ in range(batch)]
        start = [draw.choice([0, draw.randint(0, first + seq)]) for first in past] if draw.random() < 0.7 else None
        length = [draw.randint(0, first + seq) for first in past] if draw.random() < 0.4 else None
        check_call(case, seq, past, capacity, start=start, length=length, causal=causal)


@either_mask
@pytest.mark.parametrize("cluster", [1, 2])
def test_wgmma_attention_skips_and_masks_whole_blocks_of_padding(cluster, causal):
    start, length = [0, 1, 127, 128, 129, 400, 600, 250], [600, 599, 128, 512, 385, 600, 600, 100]
    for seq in (600, 200):
        q, k, v = (CUDA.normal(8, count, 3, 64, seed=seed) for seed, count in enumerate((seq, 600, 600)))
        for row, (first, end) in enumerate(zip(start, length, strict=True)):
            k[row, :first] = k[row, end:] = v[row, :first] = v[row, end:] = torch.nan
        got = cuda.attention(
            q, k, v, causal, 0.125, start=counts(CUDA, start), length=counts(CUDA, length), cluster=cluster
        )
        firsts = [max(end - seq, 0) for end in length]
        assert_right(got, by_definition, (q, k, v, causal, 0.125, firsts, start, length), "bf16")


@pytest.mark.parametrize("seq", [1, 4, 150])
@pytest.mark.parametrize("layout", ["by position", "misaligned"])
@each([CUDA, CHAIN])
def test_caches_with_other_strides(case, layout, seq):
    x, past = case.normal(2, seq, 768), [250, 33]
    dense = new_cache(case, past, 400)
    if layout == "by position":
        kv = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in dense]
    else:
        kv = [tensor.new_empty(2, 12, 400, 65)[..., 1:].copy_(tensor) for tensor in dense]
    assert_by_definition(case.block()(x, kv=kv, past=counts(case, past)), case, x, dense, past)
    case.block()(x, kv=dense, past=counts(case, past))
    assert all(same_bits(ours, theirs) for ours, theirs in zip(kv, dense, strict=True))


@each([CUDA, CHAIN, SINGLE])
def test_an_mlp_narrower_than_qkv(case):
    source, x = new_hf_block(256, 4, "bf16", "cuda", n_inner=64), case.normal(3, 200, 256)
    assert_block_right(case.build(source)(x), x, source, "bf16")


@pytest.mark.parametrize("impl", ["cuda", "fused"])
def test_tunables(impl):
    params = {
        "qkv": {"block_m": 256, "block_n": 96, "multicast": 2},
        "attention": {"cluster": 2},
        "proj": {"block_m": 64, "block_n": 128, "split_k": 2},
        "mlp": {"block_n": 64, "teams": 1, "split_k": 4},
    }
    source, x = CUDA.source(), CUDA.normal(3, 1000, 768)  # several tiles for each cluster
    assert_block_right(gpt2block.from_hf(source, impl, params=params)(x), x, source, "bf16")


@pytest.mark.parametrize(
    "params",
    [
        {"qkv": {"block_m": 64, "block_n": 128}, "proj": {"block_m": 64, "block_n": 32, "split_k": 2}},
        {"mlp": {"block_m": 64, "block_n": 128}},
    ],
    ids="+".join,
)
def test_a_tuned_block_is_the_same_chain_of_five_kernels(params):
    source = CUDA.source()
    block = gpt2block.from_hf(source, "fused", params=params)
    for seq in (1, 200):  # with one token, tuned wgmma GEMMs alternate with skinny ones
        x = CUDA.normal(1, seq, 768)
        assert_block_right(block(x), x, source, "bf16")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        block(x)
        torch.cuda.synchronize()
    assert block.plan.spans[0].plain_call
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events()) == 5


@pytest.mark.parametrize(("block_n", "teams", "multicast"), [(160, 2, 2), (192, 2, 2), (224, 1, 2), (256, 1, 1)])
def test_a_residual_through_the_pipeline_with_many_tiles_and_ragged_edges(block_n, teams, multicast):
    tile = {"block_n": block_n, "teams": teams, "multicast": multicast}
    for width, batch in (
        (128, 70),
        (1600, 8),
    ):  # fewer K steps than pipeline stages, and a residual that L2 lacks
        source, x = CUDA.source(width), CUDA.normal(batch, 1001, width)
        block = gpt2block.from_hf(source, "cuda", params={"proj": tile})
        first = block(x)
        assert_block_right(first, x, source, "bf16")
        assert all(torch.equal(block(x), first) for _ in range(20))


@pytest.mark.parametrize(("batch", "seq"), [(29, 900), (15, 1500)])
@each([CHAIN, SINGLE])
def test_attention_in_groups_of_heads_with_a_remainder(case, batch, seq):
    x = case.normal(batch, seq, 768)
    assert_block_right(case.block()(x), x, case.source(), "bf16")


@pytest.mark.parametrize("options", [{"mlp": "eager"}, {"params": {"attention": {"cluster": 2}}}])
def test_the_megakernel_refuses_what_it_cannot_run(options):
    with pytest.raises(Unsupported, match="launch=chain"):
        SINGLE.build(SINGLE.source(), **options)


@pytest.mark.parametrize(("case", "launches"), [(CHAIN, 5), (SINGLE, 1)], ids=str)
def test_how_many_kernels_run(case, launches):
    x, block = case.normal(1, 1024, 768), case.block()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        block(x)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events()) == launches


@pytest.mark.parametrize("seq", [128, 1024])
@each([CHAIN, SINGLE])
def test_ten_thousand_replays_give_the_same_bits(case, seq):
    x, block = case.normal(1, seq, 768), case.block()
    other = case.normal(1, seq, 768, seed=1)
    want, differs = block(x), torch.zeros((), dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(other)  # leaves wrong values in the workspace, so that a tile read too early shows
        differs |= (block(x) != want).any()
    for _ in range(10_000):
        graph.replay()
    assert not differs


@pytest.mark.parametrize("shape", [(1, 1024), (8, 1024)])
@each([CHAIN, SINGLE])
def test_a_call_needs_no_more_memory_than_eager(case, shape):
    def peak(block):
        block(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        block(x)
        return torch.cuda.max_memory_allocated() - before

    x = case.normal(*shape, 768)
    assert peak(case.block()) <= peak(gpt2block.from_hf(case.source(), "eager"))
