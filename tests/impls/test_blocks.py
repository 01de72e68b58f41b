"""Whole blocks through `from_hf`, against float64."""

import pytest
import torch
from filelock import FileLock

from tests.impls.cases import ALL, GPU, TCGEN05, cases, each, either_mask
from tests.impls.reference import OUTLIERS, assert_block_right, constant_row_slack, new_hf_block, parameters


def check(case, x, causal=True, head_dim=64, **options):
    width = x.shape[-1]
    got = case.block(width, head_dim, causal)(x)
    assert_block_right(got, x, case.source(width, head_dim), case.matmul, causal, **options)


@either_mask
@each(ALL)
def test_any_batch_and_length(case, causal):
    shapes = [(1, 1), (3, 17), (1, 129)]
    if case.on_gpu:
        shapes += [(1, 15), (3, 127), (1, 1023), (1, 4096)]
    for batch, seq in shapes:
        check(case, case.normal(batch, seq, case.width), causal)


@each([case for case in GPU if case.dtype == "bf16"])
def test_the_preset_workloads(case):
    for shape in [(1, 128, 768), (1, 1024, 768), (8, 1024, 768), (8, 1024, 1600)]:
        check(case, case.normal(*shape))


@pytest.mark.parametrize("width", [1024, 1280, 1600])
@each(GPU)
def test_the_wider_models(case, width):
    for batch, seq in [(1, 17), (3, 127), (1, 1023)]:
        check(case, case.normal(batch, seq, width))


@each(cases("cuda", "cuda", "bf16") + cases("cuda", "fused", "bf16") + cases("cpu", "fused_triton", "fp32"))
def test_heads_of_128(case):
    check(case, case.normal(2, 65, case.width), head_dim=128)


@each([*cases("cuda", "cuda", "fp32"), *cases("cuda", "fused", "fp32"), *cases("cpu", "fused", "fp32")])
def test_fp32_goes_to_a_backend_that_is_named(case):
    check(case, case.normal(3, 17, case.width))
    layernorm, *others = case.block().stages.values()  # cuda's LayerNorm is the same for every card and precision
    assert (layernorm, *set(others)) == (("cuda", "cuda_fp32") if case.impl == "cuda" else ("fused_triton",) * 2)


@pytest.mark.hopper
@pytest.mark.parametrize("impl", ["cuda", "fused"])
def test_hopper_runs_its_own_kernels(impl):
    (case,) = cases("cuda", impl, "bf16")
    assert set(case.block().stages.values()) == {impl}


@each(ALL)
def test_a_channel_at_3000(case):
    x = case.normal(1, 33, case.width)
    x[:, ::4, 5] = 3000
    check(case, x, limits=OUTLIERS)


@each(ALL)
def test_rows_with_a_mean_of_ten_deviations(case):
    check(case, (case.normal(1, 33, case.width) + 10) / 8)  # small, so that the residual does not hide the update


@each(ALL)
def test_rows_as_small_as_eps(case):
    check(case, case.normal(1, 33, case.width) / 256)


@each(ALL)
def test_constant_rows(case):
    x = case.normal(4, 1, case.width)
    x[:] = x.new_tensor([0, 1, -3, 0.1])[:, None, None]
    check(case, x, slack=constant_row_slack(x))


@each(ALL)
def test_gelu_far_from_zero_and_scores_of_minus_88(case):
    width = case.width
    source = new_hf_block(width, width // 64, case.dtype, case.device)
    _, _, qkv_weight, qkv_bias, _, _, _, _, _, fc_bias, out_weight, _ = parameters(source)
    qkv_weight[:, : 2 * width : 64] = 0
    qkv_bias[:width:64], qkv_bias[width : 2 * width : 64] = 32, -22
    fc_bias[:] = fc_bias.new_tensor([11, -11, 63, -63]).repeat(width)
    out_weight /= 32
    x = case.normal(1, 33, width)
    got = case.build(source)(x)
    assert_block_right(got, x, source, case.matmul, limits=OUTLIERS)


@each(ALL)
def test_input_transposed_stepped_or_offset(case):
    x, block = case.normal(1, 17, case.width), case.block()
    layouts = {
        "transposed": x.mT.contiguous().mT,
        "stepped by column": x.repeat_interleave(2, dim=2)[..., ::2],
        "stepped by row": x.repeat_interleave(2, dim=1)[:, ::2],
        "offset": torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    }
    for strided in layouts.values():
        assert_block_right(block(strided), x, case.source(), case.matmul)


@each(ALL)
def test_the_last_token_changes_no_earlier_row(case):
    x, block = case.normal(2, 129 if case.on_gpu else 17, case.width), case.block()
    before = block(x)
    x[:, -1] = case.normal(2, case.width, seed=1)
    after = block(x)
    assert torch.equal(before[:, :-1], after[:, :-1])
    assert not torch.equal(before[:, -1], after[:, -1])


@each(ALL)
def test_results_repeat_and_nothing_is_overwritten(case):
    x, block = case.normal(1, 1023 if case.on_gpu else 17, case.width), case.block()
    inputs = [x, *parameters(case.source())]
    before = [tensor.clone() for tensor in inputs]
    first = block(x)
    kept = first.clone()
    block(-x)
    assert torch.equal(first, kept)
    assert all(torch.equal(block(x), kept) for _ in range(20 if case.on_gpu else 1))
    assert all(map(torch.equal, inputs, before))


@each([c for c in GPU if c.impl != "libs" and c not in TCGEN05 and (c.dtype == "bf16" or c.impl == "cuda_fp32")])
def test_more_than_two_billion_hidden_elements(case, tmp_path_factory):
    with FileLock(tmp_path_factory.getbasetemp().parent / "memory.lock"):  # parallel test processes take turns
        if torch.cuda.mem_get_info()[0] < 24 * 2**30:
            pytest.skip("needs 24 GB of free device memory")
        x = case.normal(683, 1024, 768)
        ends = [0, -1]
        got, x = case.block()(x)[ends], x[ends]
        torch.cuda.empty_cache()
    assert_block_right(got, x, case.source(), case.matmul)
