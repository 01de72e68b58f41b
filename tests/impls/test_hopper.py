"""What only the Hopper kernels have: a choice of tiles, tunables, and the megakernel."""

import random

import pytest
import torch

import gpt2block
from gpt2block.core.errors import Unsupported
from tests.impls.cases import Case, each
from tests.impls.reference import assert_block_right, new_hf_block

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
