"""Caches and padding: `block(x, kv=..., past=..., start=..., length=...)`, against the definition in float64."""

import dataclasses
import functools

import pytest
import torch

import gpt2block
from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import AttentionMetadata, ForwardContext, chain
from gpt2block.impls import compile as compile_impl
from gpt2block.impls import cuda_mma, eager, libs
from gpt2block.impls.triton import flash
from gpt2block.native.library import CFunction, defines
from gpt2block.native.stages import NativeStages, StageSource
from gpt2block.native.triton_launch import cross_compile, launch
from tests.impls.cases import GPU, Case, cases, each, either_mask
from tests.impls.masked import assert_by_definition, by_definition, check_call, counts, new_cache, same_bits
from tests.impls.reference import assert_right, hf_block, spec_of, weights_of

ON_GPU = [*GPU, *cases("cuda", "hf", "bf16"), *cases("cuda", "eager", "bf16", "fp32"), *cases("cuda", "cuda", "fp32")]
IN_PYTORCH = cases("cpu", "hf", "fp32", "fp32-fp16") + cases("cpu", "eager", "fp32", "bf16", "fp32-fp16")
EVERY = ON_GPU + IN_PYTORCH + cases("cpu", "triton", "fp32") + cases("cpu", "fused_triton", "fp16")
ATTENTIONS = [case for case in ON_GPU if not case.impl.startswith(("hf", "fused")) and case.matmul != "fp8"]
ATTENTIONS += cases("cpu", "eager", "fp32") + cases("cpu", "triton", "fp16")
EAGER = Case("eager", "fp32", "fp32", "cpu")


@pytest.mark.parametrize("seq", [1, 5])
@each(EVERY)
def test_new_tokens_behind_a_different_past_in_each_row(case, seq):
    check_call(case, seq, [0, 70 - seq, 33], 70)


@each(ON_GPU)
def test_long_caches_and_many_new_tokens(case):
    check_call(case, 1, [1023, 0, 63, 64, 511, 1000, 1, 128], 1024)
    check_call(case, 131, [893, 0, 64], 1024, start=[700, 70, 0])


@either_mask
@each(ON_GPU + IN_PYTORCH)
def test_a_cache_with_padding_on_both_sides(case, causal):
    check_call(case, 6, [9, 0, 4], 20, start=[3, 2, 0], length=[12, 4, 3], causal=causal)
    check_call(case, 6, [0, 0], 6, start=[2, 0], length=[6, 3], causal=causal)


@either_mask
@each(EVERY)
def test_padding_without_a_cache(case, causal):
    x, start, length = case.normal(3, 9, case.width), [4, 0, 2], [9, 3, 2]
    got = case.block(causal=causal)(x, start=counts(case, start), length=counts(case, length))
    assert_by_definition(got, case, x, new_cache(case, [0] * 3, 9), [0] * 3, start, length, causal)


@each(ON_GPU + IN_PYTORCH)
def test_token_by_token_is_the_plain_call(case):
    x, kv, past = case.normal(2, 7, case.width), new_cache(case, [0, 0], 7), counts(case, [0, 0])
    pieces = []
    for piece in x.split([3, 1, 2, 1], dim=1):
        pieces.append(case.block()(piece, kv=kv, past=past))
        past += piece.shape[1]
    assert_by_definition(torch.cat(pieces, 1), case, x, new_cache(case, [0, 0], 7), [0, 0])


@pytest.mark.parametrize("seq", [1, 3])
@each(EVERY)
def test_a_row_without_room_writes_nothing_and_gives_nan(case, seq):
    past = [8 - seq, 9 - seq, 2**31 - 1, -1]
    x, roomy = case.normal(4, seq, case.width), new_cache(case, [10] * 4, 10)
    kv, before = tuple(tensor[:, :, 1:9] for tensor in roomy), [tensor.clone() for tensor in roomy]
    got = case.block()(x, kv=kv, past=counts(case, past))
    assert got[1:].isnan().all()
    assert_by_definition(got[:1], case, x[:1], [tensor[:1, :, 1:9] for tensor in before], past[:1])
    for tensor, old in zip(roomy, before, strict=True):
        old[0, :, 9 - seq : 9] = tensor[0, :, 9 - seq : 9]
        assert same_bits(tensor, old)


def test_more_tokens_than_the_capacity():
    kv = new_cache(EAGER, [0], 2)
    assert EAGER.block()(EAGER.normal(1, 3, EAGER.width), kv=kv, past=counts(EAGER, [0])).isnan().all()
    assert all(tensor.isnan().all() for tensor in kv)


@either_mask
@pytest.mark.parametrize(("seq", "keys", "head_dim"), [(70, 70, 64), (1, 150, 64), (70, 150, 80)])
@each(ATTENTIONS)
def test_the_stage_reads_only_valid_keys(case, seq, keys, head_dim, causal):
    start, length = [0, 66, 3, 40, -5], [keys, 70, 37, 20, keys + 9]
    starts, ends = [max(first, 0) for first in start], [min(end, keys) for end in length]
    q, k, v = (case.normal(5, count, 2, head_dim, seed=seed) for seed, count in enumerate((seq, keys, keys)))
    for row, (first, end) in enumerate(zip(starts, ends, strict=True)):
        k[row, :first] = k[row, end:] = v[row, :first] = v[row, end:] = torch.nan
    keywords = {"start": counts(case, start), "length": counts(case, length)}
    source = hf_block(2 * head_dim, 2, case.dtype, case.device)
    function = case.stage_function("attention", source).call
    got = function(q, k, v, causal, 0.125, matmul=case.matmul, **keywords)
    firsts = [max(end - seq, 0) for end in ends]
    assert_right(got, by_definition, (q, k, v, causal, 0.125, firsts, starts, ends), case.matmul)
    assert not got[3].any()


@each(ATTENTIONS)
def test_without_a_length_the_last_query_sits_at_the_last_key(case):
    q, k, v = (case.normal(1, count, 2, 64, seed=seed) for seed, count in enumerate((3, 40, 40)))
    got = case.run_stage("attention", q, k, v, True, 0.125)
    assert_right(got, by_definition, (q, k, v, True, 0.125, [37], [0], [40]), case.matmul)


@pytest.mark.gpu
def test_mma_attention_rounds_fp32_storage_to_fp16():
    case = Case("cuda_mma", "fp32", "fp16", "cuda")
    for seq, length in ((150, None), (3, [150, 77])):
        q, k, v = (case.normal(2, count, 3, 64, seed=seed) for seed, count in enumerate((seq, 150, 150)))
        got = cuda_mma.attention(q, k, v, True, 0.125, length=counts(case, length), matmul="fp16")
        ends = length or [150, 150]
        assert_right(got, by_definition, (q, k, v, True, 0.125, [end - seq for end in ends], [0, 0], ends), "fp16")


@each(ON_GPU)
def test_a_graph_replays_at_any_past_and_nothing_synchronises(case):
    x, kv, past = case.normal(2, 1, case.width), new_cache(case, [64, 64], 64), counts(case, [63, 63])
    block, graph = case.block(), torch.cuda.CUDAGraph()
    block(x, kv=kv, past=past)
    with torch.cuda.graph(graph):  # which fails at any synchronisation
        got = block(x, kv=kv, past=past)
    past.copy_(counts(case, [5, 40]))
    before = [tensor.clone() for tensor in kv]
    graph.replay()
    assert_by_definition(got, case, x, before, [5, 40])


@each(cases("cpu", "compile", "fp32") + cases("cuda", "compile", "bf16"))
def test_compile_serves_a_cache_of_any_capacity(case, monkeypatch):
    if not case.on_gpu:  # Inductor takes half a minute on a CPU
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
        for name in ("compiled", "compiled_attention"):
            monkeypatch.setattr(compile_impl, name, functools.cache(getattr(compile_impl, name).__wrapped__))
    for capacity in range(4, 16):  # more than Dynamo would compile one by one
        check_call(case, 1, [capacity - 1, 2], capacity)
    check_call(case, 3, [0, 2], 8, start=[1, 0])


@each(cases("cpu", "libs", "fp32"))
def test_the_sublayers_of_libs_take_a_cache(case):
    sublayers = libs.ATTENTION_SUBLAYER, libs.MLP_SUBLAYER
    run = chain([libs.fuse(steps, weights_of(case.source()), spec_of(case.source())).run for steps in sublayers])

    def block(x, kv, past, start, length):
        context = ForwardContext(*x.shape[:2], AttentionMetadata(DenseCache(*kv, past), start, length))
        return run(x.flatten(0, 1), x.flatten(0, 1), context)[0].view(x.shape)

    check_call(case, 2, [0, 5], 8, block=block)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_cache_kernel_writes_what_pytorch_does(device):
    case = Case("eager", "fp16", "fp16", device)
    _, k, v = case.normal(5, 19, 3, 2, 20).unbind(2)
    past = counts(case, [0, 0, 11, 0, 12, 0, -1, 0, 2**31 - 1, 0])[::2]
    ours, theirs = (tuple(case.normal(2, 5, 32, 2, 20, seed=1)[:, :, 1:31].transpose(2, 3)) for _ in range(2))
    got = DenseCache(*ours, past).append(k, v, launch)
    want = DenseCache(*theirs, past).append_with_pytorch(k, v)
    assert got[0].tolist() == want[0].tolist() == [19, 30, 0, 0, 0]
    assert got[1].tolist() == want[1].tolist() == [False, False, True, True, True]
    assert torch.equal(ours[0]._base, theirs[0]._base)


def test_the_triton_kernels_compile_for_hopper():
    spec = dataclasses.replace(spec_of(hf_block(128, 2)), arch=90)
    new = torch.empty(1, 1, 12, 64, device="meta").bfloat16()
    kv = torch.empty(1, 12, 1024, 64, device="meta").bfloat16()
    with cross_compile(spec) as kernels:
        filled, _ = DenseCache(kv, kv, new.new_empty(1, dtype=torch.int32)).append(new, new, launch)
        flash.attend(new, kv.transpose(1, 2), kv.transpose(1, 2), True, 0.125, None, None, filled)
    assert [kernel.name for kernel in kernels] == ["append_to_cache", "attention"]
    assert kernels[1].metadata.shared <= 232448


def test_a_kernel_without_the_keywords_is_refused_for_lengths_only(own_kernels):
    own_kernels(attention=lambda q, k, v, causal, scale, **ignored: eager.attention(q, k, v, causal, scale))
    block, x = gpt2block.from_hf(EAGER.source(), "eager", attention="own"), EAGER.normal(1, 3, EAGER.width)
    assert torch.equal(block(x), EAGER.block()(x))
    message = r"attention of own takes no sequence lengths.*start=None and length=None"
    for keywords in ({"length": counts(EAGER, [2])}, {"kv": new_cache(EAGER, [0], 4), "past": counts(EAGER, [0])}):
        with pytest.raises(Unsupported, match=message):
            block(x, **keywords)


@pytest.mark.parametrize("declaration", ["", 'extern "C" int attention_takes_bounds() { return 1; }'])
def test_a_cuda_file_declares_lengths_by_a_function(tmp_path, declaration):
    (tmp_path / "mine.cu").write_text(f'extern "C" int attention(const void*) {{ return 0; }} {declaration}')
    function = CFunction([CudaUnit(tmp_path / "mine.cu", 80, defines(find_precision("bf16")))], "attention")
    assert function.takes_lengths == bool(declaration)


@pytest.mark.gpu
def test_a_cuda_file_without_that_function_is_refused_for_lengths_only(tmp_path):
    (tmp_path / "mine.cu").write_text('extern "C" int attention(const void*) { return 0; }')
    attention = NativeStages({"attention": StageSource([tmp_path / "mine.cu"])}).attention
    q = torch.ones(1, 4, 1, 64).cuda()
    assert attention(q, q, q, True, 1.0).shape == q.shape
    with pytest.raises(Unsupported, match=r"mine\.cu takes no sequence lengths.*attention_takes_bounds"):
        attention(q, q, q, True, 1.0, length=q.new_ones(1, dtype=torch.int32))


KV, PAST = (torch.zeros(2, 2, 8, 64),) * 2, torch.zeros(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kv": KV}, "kv= and past= go together"),
        ({"past": PAST}, "kv= and past= go together"),
        ({"kv": KV, "past": 3}, r"past= takes a \(2,\) torch.int32 tensor on cpu, and got a value of type int"),
        ({"kv": KV, "past": PAST.long()}, r"got \(2,\) torch.int64"),
        ({"start": PAST[:1]}, r"start= takes a \(2,\)"),
        ({"length": PAST.to("meta")}, "length= takes .* on meta"),
        ({"kv": KV[0], "past": PAST}, r"Pass kv=\(k, v\)"),
        ({"kv": (KV[0], KV[1][:, :, :7]), "past": PAST}, r"two \(2, 2, capacity, 64\) .* of one capacity"),
        ({"kv": (KV[0], KV[1].half()), "past": PAST}, "torch.float16"),
        ({"kv": (None, None), "past": PAST}, "NoneType"),
    ],
)
def test_a_wrong_cache_or_length_says_what_was_expected(keywords, message):
    with pytest.raises(ValueError, match=message):
        EAGER.block()(EAGER.normal(2, 1, EAGER.width), **keywords)
