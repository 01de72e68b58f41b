"""What only `matmul=fp8` has: its scales, its verdict and its baselines. `cases.py` gives it every kernel's tests."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpt2block
from gpt2block.core import fp8, registry
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES
from gpt2block.core.planner import assign
from gpt2block.core.precision import find_precision
from gpt2block.impls import _fp8, eager, triton
from gpt2block.impls._architectures import HOPPER
from gpt2block.impls._cuda_fp8 import CudaKernels
from gpt2block.impls.triton.fp8 import TritonKernels
from gpt2block.results.job import Variant
from tests.impls.cases import FP8, each
from tests.impls.masked import check_call
from tests.impls.reference import EPS, assert_block_right, hf_block, new_hf_block, parameters, whole_block
from tests.tasks.build_task.specs import gpt2


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(0, 2.0**127, width=32))
def test_a_scale_is_the_least_power_of_two_that_holds_its_bound(bound):
    scale = fp8.scale_for(torch.tensor(bound))
    assert torch.frexp(scale).mantissa == 0.5
    assert fp8.codes(torch.tensor(bound), scale).float().isfinite()
    assert scale == fp8.SMALLEST_SCALE or bound / scale >= fp8.LARGEST_CODE / 2


def test_a_loose_bound_rounds_as_a_tight_one_does():
    values = 1 + torch.rand(1000, generator=torch.Generator().manual_seed(0))
    tight, loose = (fp8.rounded(values, fp8.scale_for(torch.tensor(bound))) for bound in (2.0, 3000.0))
    assert torch.equal(tight, loose)
    assert 2**-5 < ((tight - values) / values).abs().max() <= 2**-4


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_makes_its_matrix_nan(bad):
    assert fp8.rounded_weight(torch.tensor([[1, bad], [2, 3]])).isnan().all()


@pytest.mark.parametrize("normalise", [False, True])
@each([case for case in FP8 if case.impl in ("cuda", "triton")])
def test_a_rows_scale_keeps_its_largest_value_exact_and_rounds_other_outliers_well(case, normalise):
    kernels = TritonKernels() if case.impl == "triton" else CudaKernels(HOPPER)
    x = case.normal(64, 256)
    ones = x.new_ones(256)
    x[:, ::64] *= 50
    scales = (kernels.normalise(x, ones, 0 * ones, EPS, (None, ones)) if normalise else kernels.quantise(x)).scales
    values = torch.layer_norm(x.float(), [256], eps=EPS) if normalise else x.float()
    tops = values.abs().amax(1) / scales
    assert torch.allclose(tops, tops.to(fp8.CODE).float(), rtol=1e-4) and tops.min() > fp8.LARGEST_CODE / 2
    chosen, plain = fp8.rounded(values, scales[:, None]), fp8.rounded_rows(values)
    assert (chosen - values).norm() < 0.7 * (plain - values).norm()


def test_the_worst_input_stays_under_its_bound_and_comes_near_it():
    gain, shift, weight, bias, *_ = parameters(hf_block(128, 2))
    worst = (gain[:, None] * weight).T  # row j points along column j
    reached = eager.qkv(eager.layernorm(worst, gain, shift, EPS), weight, bias, matmul="fp8").diagonal()
    shares = reached / _fp8.output_bounds((gain, shift), weight, bias)
    assert 0.6 < shares.max() < 1


@each(FP8)
def test_the_inputs_that_give_the_largest_values_and_hidden_features_do_not_overflow(case):
    source = new_hf_block(case.width, case.width // 64, case.dtype, case.device)
    for parameter in (*source.attn.c_proj.parameters(), source.ln_1.bias, source.ln_2.bias):
        parameter.data /= 64  # so that the MLP sees the input too, and the bounds are tight
    w = parameters(source)
    columns = torch.cat([(w[0][:, None] * w[2]).T[-8:], (w[6][:, None] * w[8]).T[:8]])
    x = (columns * case.width**0.5)[:, None].contiguous()  # each is a row of its own, so attention gives its value
    assert_block_right(case.build(source)(x), x, source, "fp8")


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@each(FP8)
def test_an_input_that_is_not_finite_spoils_its_own_batch_row_and_no_other(case, bad):
    x = case.normal(2, 40, case.width)
    x[1, 39, 5] = bad
    out = case.block()(x)
    assert out[1, 39].isnan().all() and out[0].isfinite().all()


@each([case for case in FP8 if case.dtype == "fp16"])
def test_a_value_past_fp16_is_nan_and_not_the_largest_code(case):
    source = new_hf_block(case.width, case.width // 64, "fp16", case.device)
    source.attn.c_attn.weight.data[:, -1] = 3000 * source.ln_1.bias.data.sign()
    assert case.build(source)(case.normal(1, 3, case.width)).isnan().all()


@each(FP8)
def test_a_cache_far_larger_than_the_weights_could_fill_it(case):
    x, past = case.normal(1, 1, case.width), torch.tensor([8], dtype=torch.int32, device=case.device)
    k, v = case.normal(2, 1, case.width // 64, 9, 64, seed=1)
    plain = gpt2block.from_hf(case.source(), "eager")
    got, want = (block(x, kv=(k.clone(), 500 * v), past=past).float() for block in (case.block(), plain))
    assert (got - want).norm() < 0.3 * want.norm()
    check_call(case, 3, [5, 0], 8)


@pytest.mark.parametrize("swap", [{"layernorm": "hf"}, {"attention": "hf"}, {"proj": "eager"}], ids=lambda s: str(*s))
@each(FP8)
def test_a_swap_cuts_the_fusions_and_may_know_nothing_of_fp8(case, swap):
    x, block = case.normal(2, 17, case.width), case.build(case.source(), **swap)
    assert_block_right(block(x), x, case.source(), "fp8")
    assert block.stages == dict.fromkeys(STAGES, case.impl) | dict.fromkeys(swap, "eager")  # which hf falls back on


@pytest.mark.parametrize("impl", ["cuda", "fused", "triton"])
@pytest.mark.hopper
def test_a_block_is_seven_kernels(impl):
    block = gpt2block.from_hf(hf_block(768, 12, "bf16", "cuda"), impl, matmul="fp8")
    block(x := torch.randn(1, 300, 768, device="cuda", dtype=torch.bfloat16))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        block(x)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events()) == 7


def owners(name, arch, **changes):
    spec = replace(gpt2(arch), precision=find_precision("bf16", "fp8"), **changes)
    return {impl.name for impl in assign(dict.fromkeys(STAGES, registry.load(name)), spec).values()}


@pytest.mark.parametrize("name", ["cuda", "fused", "triton", "libs"])
def test_a_card_without_fp8_is_refused(name):
    with pytest.raises(Unsupported, match=r"FP8 tensor cores, from sm_89 up, and this is sm_80\. .* impl=eager"):
        owners(name, 80)


def test_who_runs_it_on_other_cards_and_shapes():
    assert owners("eager", 80) == {"eager"}
    assert owners("fused", 89) == owners("fused", 90, width=96) == {"fused_triton"}
    assert owners("fused", 100) == {"fused"}
    assert owners("cuda", 90, head_dim=128) == {"cuda", "cuda_mma"}
    for name, arch, changes, said in [
        ("cuda", 89, {}, "qkv=triton"),
        ("hf", 90, {}, "does not run in bf16 with matmul=fp8"),
        ("fused", 90, {"launch": "single"}, "no kernel for matmul=fp8"),
    ]:
        with pytest.raises(Unsupported, match=said):
            owners(name, arch, **changes)


def test_the_16_bit_functions_of_triton_refuse_it():
    x, w = torch.ones(1, 128).half(), parameters(hf_block(128, 2, "fp16"))
    with pytest.raises(Unsupported, match=r"torch\.ops"):
        triton.qkv(x, *w[2:4], matmul="fp8")


def test_the_formats_error_is_told_apart_and_not_judged(make_job, run_here):
    stock = Variant("stock", "hf", unquantised=True)
    runs = run_here(make_job("eager", stock, dtype="bf16", matmul="fp8"))
    assert (runs["eager"].verdict, runs["stock"].verdict, runs["stock"].format_error) == ("pass", "pass", None)
    assert 0.03 < runs["eager"].format_error < 0.12
    assert run_here(make_job("eager", dtype="bf16"))["eager"].format_error is None


@pytest.mark.parametrize("factor", [0.5, 1.2])
@pytest.mark.parametrize("stage", ["qkv", "proj", "mlp"])
def test_a_wrong_scale_fails_in_its_stage(make_job, run_here, own_kernels, stage, factor):
    def wrong(x, weight, *rest, matmul):
        return getattr(eager, stage)(x, factor * weight, *rest, matmul=matmul)

    arguments = {"qkv": lambda x, weight, bias, matmul: wrong(x, weight, bias, matmul=matmul)}
    arguments["proj"] = lambda x, weight, bias, residual, matmul: wrong(x, weight, bias, residual, matmul=matmul)
    arguments["mlp"] = lambda x, fc_weight, fc_bias, out_weight, out_bias, residual, matmul: wrong(
        x, fc_weight, fc_bias, out_weight, out_bias, residual, matmul=matmul
    )
    own_kernels(**{stage: arguments[stage]})
    run = run_here(make_job("own", dtype="bf16", matmul="fp8"))["own"]
    assert (run.verdict, run.failed_stage) == ("fail", stage)


def test_attention_is_still_held_to_16_bits(make_job, run_here, own_kernels):
    own_kernels(attention=lambda q, k, v, causal, scale: fp8.rounded_rows(eager.attention(q, k, v, causal, scale)))
    run = run_here(make_job("own", dtype="bf16", matmul="fp8"))["own"]
    assert (run.verdict, run.failed_stage) == ("fail", "attention")


def test_eager_differs_from_16_bits_by_what_three_mantissa_bits_give():
    source, x = hf_block(128, 2), torch.randn(1, 64, 128, generator=torch.Generator().manual_seed(0))
    exact, emulated = (whole_block(x, *parameters(source), heads=2, matmul=matmul) for matmul in (None, "fp8"))
    assert 0.03 < (emulated - exact).norm() / (exact - x).norm() < 0.12
