"""A block on a paged cache, against the same block in `eager` on a dense one."""

import copy
import random

import pytest
import torch

import gpt2block
from gpt2block.core import fp8
from gpt2block.core.errors import UsageError
from gpt2block.core.paged_cache import PagedCache
from gpt2block.native.triton_launch import launch
from tests.impls.cases import cases, each
from tests.impls.masked import counts
from tests.impls.reference import assert_right
from tests.llama.layers import FUSED, QWEN2, SMOL, TINY, block_of, models
from tests.paged.pools import LAYOUTS, SCALES, bits, dense_cache, paged

(EAGER, INTERPRETED) = *cases("cpu", "eager", "fp16"), *cases("cpu", "triton", "fp16")
ON_CPU = [EAGER, INTERPRETED, *cases("cpu", "hf", "fp32")]
ON_GPU = [
    FUSED,
    *cases("cuda", "cuda", "fp16"),
    *cases("cuda", "triton", "bf16", "fp32"),
    *cases("cuda", "libs", "bf16"),
]


def blocks(case, family, causal=True):
    """The block under test, and `eager` in its type and in fp32."""
    if family == "gpt2":
        source = case.source()
        others = (gpt2block.from_hf(each, "eager", causal=causal) for each in (source, widened(source)))
        return case.block(causal=causal), *others
    shape = TINY[0] if not case.on_gpu else QWEN2 if family == "qwen" else SMOL
    exact = gpt2block.from_hf(widened(models(shape, case.dtype, case.device)[0].layers[0]), "eager", causal=causal)
    return block_of(case, shape, causal=causal), block_of(case, shape, "eager", causal), exact


def widened(source):
    return copy.deepcopy(source).float()


def check(case, three, seq, past, page_size, layout="older-vllm", in_fp8=False, start=None, length=None, seed=0):
    block, peer, exact = three
    spec, start = block.plan.spec, start or [0] * len(past)
    capacity = page_size * -(-(max(past) + seq + seed % 3) // page_size)
    kv = dense_cache(case, spec.kv_heads, spec.head_dim, past, start, capacity, in_fp8)
    needed = [range(min(first, filled), filled + seq) for first, filled in zip(start, past, strict=True)]
    pools, table = paged(kv, needed, page_size, layout, in_fp8, seed)
    before = [pool.clone() for pool in pools]
    x = case.normal(len(past), seq, spec.width, seed=seed)
    given = {"past": counts(case, past), "start": counts(case, start), "length": counts(case, length)}
    in_pages = {**given, "pages": table, "kv_scales": SCALES if in_fp8 else None}

    got = block(x, kv=pools, **in_pages)
    want = exact(x.float(), kv=(wide := tuple(tensor.float().clone() for tensor in kv)), **given)
    if in_fp8:  # which rounds the new tokens before they are attended to
        rounded = peer(x, kv=tuple(pool.clone() for pool in before), **in_pages)
    else:
        rounded = peer(x, kv=tuple(tensor.clone() for tensor in kv), **given)
    assert_right(got, lambda matmul=None: want.double() if matmul is None else rounded, (), case.matmul, residual=x)

    rows = torch.arange(len(past), device=x.device)[:, None]
    positions = given["past"][:, None] + torch.arange(seq, device=x.device)
    slots = table[rows, positions // page_size], positions % page_size
    for pool, old, wanted, scale in zip(pools, before, wide, SCALES, strict=True):
        written = bits(pool)[slots].view(pool.dtype).float() * (scale if in_fp8 else 1)
        torch.testing.assert_close(written, wanted[rows, :, positions], rtol=0.07 if in_fp8 else 0.01, atol=0.06)
        bits(old)[slots] = bits(pool)[slots]
        assert torch.equal(bits(pool), bits(old))


@pytest.mark.parametrize("layout", LAYOUTS)
@each([INTERPRETED, *ON_GPU[:3]])
def test_an_engines_layout_works_where_it_lies(case, layout, monkeypatch):
    three = blocks(case, "llama")
    if case.impl == "triton" or (layout != "misaligned" and torch.cuda.get_device_capability() == (9, 0)):
        monkeypatch.delattr(PagedCache, "gather")
    for seq in (1, 5):
        check(case, three, seq, [0, 9, 20], 1 if layout == "sglang" else 4, layout)


@pytest.mark.parametrize("family", ["gpt2", "llama", pytest.param("qwen", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_fp8", [False, True], ids=["plain", "fp8"])
@each([*ON_CPU, *ON_GPU])
def test_paged_and_dense_agree_on_random_tables_lengths_and_layouts(case, in_fp8, family):
    if (in_fp8 and case.dtype == "fp32") or (family == "qwen" and not case.on_gpu):
        pytest.skip("FP8 goes with 16 bits, and a CPU has one shape of Llama's")
    draw, by_mask = random.Random(family), {causal: blocks(case, family, causal) for causal in (True, False)}
    for seed in range(30 if case is FUSED else 8 if case.on_gpu else 3):
        batch = draw.choice([1, 2, 5, 33, 70] if case.on_gpu else [1, 3])
        seq = draw.choice([1, 1, 1, 2, 9, 130, 300] if case.on_gpu and batch < 9 else [1, 1, 6])
        longest = draw.choice([0, 17, 200, 3000] if case.on_gpu else [17, 150])
        past = [draw.choice([0, longest, draw.randint(0, longest)]) for _ in range(batch)]
        start = [draw.choice([0, draw.randint(0, filled + seq)]) for filled in past]
        length = [draw.randint(0, filled + seq) for filled in past] if draw.random() < 0.3 else None
        page_size = draw.choice([1, 2, 16, 256] if case.impl != "triton" else [1, 16])
        three = by_mask[draw.random() < 0.8]
        check(case, three, seq, past, page_size, draw.choice([*LAYOUTS][:-1]), in_fp8, start, length, seed)


@each([EAGER, FUSED])
def test_a_cache_so_long_that_attention_starts_without_pdl(case):
    block, peer, exact = three = blocks(case, "qwen")
    spec, past = block.plan.spec, [4095 - 7 * row for row in range(33 if case.on_gpu else 2)]
    check(case, three, 1, past, 16)
    kv = dense_cache(case, spec.kv_heads, spec.head_dim, past, [0] * len(past), 4096)
    x, filled = case.normal(len(past), 1, spec.width), counts(case, past)
    want = exact(x.float(), kv=tuple(tensor.float() for tensor in kv), past=filled)
    got, rounded = (own(x, kv=tuple(tensor.clone() for tensor in kv), past=filled) for own in (block, peer))
    assert_right(got, lambda matmul=None: want.double() if matmul is None else rounded, (), case.matmul, residual=x)


def small_call(case, seq=1, past=(5, 5, 5, 5), **options):
    block = block_of(case, SMOL if case.on_gpu else TINY[0])
    spec = block.plan.spec
    kv = dense_cache(case, spec.kv_heads, spec.head_dim, past, [0] * len(past), 12, **options)
    pools, table = paged(kv, [range(12)] * len(past), 4, **options)
    return block, case.normal(len(past), seq, spec.width), {"kv": pools, "pages": table, "past": counts(case, past)}


@pytest.mark.parametrize("seq", [1, 4])
@each([*ON_CPU, *ON_GPU[:3]])
def test_a_row_that_leaves_the_table_or_the_pool_gives_nan_and_harms_no_other(case, seq):
    block, x, given = small_call(case, seq, past=(5,) * 6)
    right = block(x, **given | {"kv": tuple(pool.clone() for pool in given["kv"])})
    table, past, before = given["pages"], given["past"], [pool.clone() for pool in given["kv"]]
    own_pages = table[[0, 1]].flatten().clone()
    table[1, 0], table[2, 1], table[3, 1], past[4], past[5] = 10**9, -1, len(before[0]), 13 - seq, -1
    got = block(x, **given)
    torch.testing.assert_close(got[0], right[0], rtol=0.02, atol=0.02)
    assert got[1:].isnan().all()
    for pool, old in zip(given["kv"], before, strict=True):
        old[own_pages] = pool[own_pages]
        assert torch.equal(bits(pool), bits(old))


@each([INTERPRETED, FUSED])
def test_rows_share_the_pages_of_a_prefix(case):
    block, x, given = small_call(case, past=(8, 8))
    given["pages"][1, :2] = given["pages"][0, :2]
    first, second = block(x[:1].expand_as(x), **given)
    assert first.isfinite().all()
    torch.testing.assert_close(first, second, rtol=0.02, atol=0.02)


@each(ON_CPU[:2])
def test_new_tokens_are_rounded_to_fp8_even_if_they_fill_the_table(case):
    block, x, given = small_call(case, seq=4, past=(0, 0), in_fp8=True)
    roomy, full = (block(x, **given | {"pages": given["pages"][:, :most]}, kv_scales=SCALES) for most in (3, 1))
    torch.testing.assert_close(full, roomy, rtol=0.002, atol=0.002)


@pytest.mark.parametrize("page_size", [1, 4])
def test_the_append_kernel_does_what_pytorch_does(page_size):
    spec, new = block_of(EAGER, TINY[0]).plan.spec, EAGER.normal(2, 4, 18, 2, 16)
    results = []
    for kernel in (None, launch):
        cache = PagedCache.allocate(new, 4, 24, spec, page_size, "fp8")
        cache.past.copy_(torch.tensor([3, 7, 0, -1]))
        cache.pages[2, 17 // page_size] = len(cache.k)
        results.append([*cache.append(*new, kernel), bits(cache.k), bits(cache.v)])
    assert results[0][0].tolist() == [21, 0, 0, 0]
    assert all(map(torch.equal, *results))


@each(ON_GPU[:3])
def test_one_graph_follows_the_table_the_lengths_and_the_scales(case):
    block, x, given = small_call(case, past=(9, 9, 9, 9), in_fp8=True)
    given["kv_scales"] = tuple(torch.tensor(scale, device="cuda") for scale in SCALES)
    block(x, **given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = block(x, **given)
    given["pages"].copy_(given["pages"].flip(0))
    given["past"].copy_(counts(case, [0, 3, 9, 4]))
    given["kv_scales"][1].mul_(2)
    graph.replay()
    assert out.isfinite().all() and torch.equal(out, block(x, **given))


@each([EAGER, FUSED])
def test_a_compiled_call_writes_into_views_of_one_pool(case):
    results = []
    for wrap in (lambda call: call, lambda call: torch.compile(call, fullgraph=True, backend="aot_eager")):
        torch.compiler.reset()
        block, x, given = small_call(case, in_fp8=True)
        results.append(
            [wrap(lambda x, given, block=block: block(x, **given, kv_scales=SCALES))(x, given), *map(bits, given["kv"])]
        )
    assert all(map(torch.equal, *results))


def test_large_values_saturate_in_fp8():
    assert fp8.as_cached(torch.tensor([1e6, -1e6]), 0.5).tolist() == [224, -224]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda given: {"pages": given["pages"].long()}, r"pages= takes a \(4, most pages\) torch.int32"),
        (lambda given: {"pages": given["pages"][:2]}, r"pages= takes a \(4, most pages\)"),
        (lambda given: {"past": None}, "takes kv=, past= and pages="),
        (lambda given: {"pages": None, "kv_scales": SCALES}, "takes kv=, past= and pages="),
        (lambda given: {"kv": [pool[:, :3] for pool in given["kv"]]}, "pages of 3.*power of two"),
        (lambda given: {"kv": [pool.transpose(1, 2) for pool in given["kv"]]}, r"\(pages, page_size, 2, 16\)"),
        (lambda given: {"kv": [pool.float() for pool in given["kv"]]}, "torch.float16 or torch.float8_e4m3fn"),
        (lambda given: {"kv": [pool.to(fp8.CODE) for pool in given["kv"]]}, "takes kv_scales="),
        (lambda given: {"kv": [pool.to(fp8.CODE) for pool in given["kv"]], "kv_scales": (0, 1)}, "above 0"),
        (lambda given: {"kv_scales": SCALES}, "Leave it out"),
    ],
)
def test_wrong_arguments_are_refused_with_the_cause(change, said):
    block, x, given = small_call(EAGER)
    with pytest.raises(UsageError, match=said):
        block(x, **given | change(given))
