import pytest
import torch
import torch.nn.functional as F

from gpt2block.core.family import STEPS
from gpt2block.core.spec import Span
from gpt2block.impls import eager
from gpt2block.results.job import Variant


def mlp_with(activation):
    return lambda x, w1, b1, w2, b2, residual: residual + activation(x @ w1 + b1) @ w2 + b2


def qkv_then(spoil):
    def qkv(x, weight, bias):
        out = eager.qkv(x, weight, bias)
        spoil(out)
        return out

    return qkv


def last_partial_tile(out):
    if len(out) % 8:
        out[-1] = out[-2]


def unbiased_variance(x, weight, bias, eps):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + eps).rsqrt() * weight + bias


def scribbles_on_input(x, weight, bias):
    out = eager.qkv(x, weight, bias)
    x[0, 0] += 1
    return out


def scribbles_on_weight(x, weight, bias, residual):
    out = eager.proj(x, weight, bias, residual)
    weight[0, 0] += 1
    return out


class Lazy(torch.Tensor):
    pass


WRONG = {
    "wrong eps": ("layernorm", lambda x, w, b, eps: eager.layernorm(x, w, b, eps / 10)),
    "dropped LayerNorm bias": ("layernorm", lambda x, w, b, eps: eager.layernorm(x, w, 0 * b, eps)),
    "dropped qkv bias": ("qkv", lambda x, w, b: x @ w),
    "one NaN": ("qkv", qkv_then(lambda out: out[3, 5].fill_(torch.nan))),
    "one element": ("qkv", qkv_then(lambda out: out[3, 5].add_(0.5))),
    "last partial tile": ("qkv", qkv_then(last_partial_tile)),
    "overwritten input": ("qkv", scribbles_on_input),
    "zeros": ("attention", lambda q, k, v, causal, scale: torch.zeros_like(q)),
    "no mask": ("attention", lambda q, k, v, causal, scale: eager.attention(q, k, v, False, scale)),
    "wrong scale": ("attention", lambda q, k, v, causal, scale: eager.attention(q, k, v, causal, 1.1 * scale)),
    "dropped proj bias": ("proj", lambda x, w, b, residual: residual + x @ w),
    "transposed weight": ("proj", lambda x, w, b, residual: eager.proj(x, w.T, b, residual)),
    "overwritten weight": ("proj", scribbles_on_weight),
    "unwritten memory": ("mlp", lambda x, *rest: torch.empty_like(x)),
    "only the residual": ("mlp", lambda x, *rest: rest[-1]),
    "relu": ("mlp", mlp_with(F.relu)),
    "tensor subclass": ("mlp", lambda *args: eager.mlp(*args).as_subclass(Lazy)),
    "wrong dtype": ("mlp", lambda *args: eager.mlp(*args).double()),
}


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_fails_and_its_stage_is_named(fault, dtype, own_kernels, make_job, run_here):
    stage, kernel = WRONG[fault]
    own_kernels(**{stage: kernel})
    runs = run_here(make_job("own", "eager", dtype=dtype))
    assert (runs["own"].verdict, runs["own"].failed_stage) == ("fail", stage)
    assert stage in runs["own"].reason
    assert runs["eager"].verdict == "pass"


@pytest.mark.parametrize(("stage", "kernel"), [("mlp", mlp_with(F.gelu)), ("layernorm", unbiased_variance)])
def test_fp32_shows_the_small_faults(stage, kernel, own_kernels, make_job, run_here):
    own_kernels(**{stage: kernel})
    assert run_here(make_job("own"))["own"].failed_stage == stage


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("dtype", "matmul"), [("bf16", None), ("fp16", None), ("fp32", None), ("fp32", "fp16")])
@pytest.mark.parametrize(("batch", "seq"), [(1, 1), (3, 33)])
def test_honest_implementations_pass(batch, seq, dtype, matmul, causal, make_job, run_here):
    runs = run_here(make_job("eager", "hf", batch=batch, seq=seq, dtype=dtype, matmul=matmul, causal=causal))
    assert [run.verdict for run in runs.values()] == ["pass", "pass"]


def test_fp16_gemms_do_not_pass_for_fp32(own_kernels, make_job, run_here):
    own_kernels(qkv=lambda x, w, b: eager.qkv(x.half(), w.half(), b.half()).float())
    assert run_here(make_job("own"))["own"].failed_stage == "qkv"
    assert run_here(make_job("own", matmul="fp16"))["own"].verdict == "pass"


@pytest.mark.parametrize("is_wrong", [lambda call: call == 1, lambda call: call > 1], ids=["first", "later"])
def test_every_call_counts(is_wrong, own_kernels, make_job, run_here):
    calls = []

    def qkv(x, weight, bias):
        calls.append(x)
        return eager.qkv(x, weight, bias) * (2 if is_wrong(len(calls)) else 1)

    own_kernels(qkv=qkv)
    assert run_here(make_job("own"))["own"].verdict == "fail"


def test_a_result_remembered_by_address_fails(own_impl, make_job, run_here):
    def fuse(steps, weights, spec):
        known = {}

        def run(value, residual, context):
            if value.data_ptr() not in known:
                x = value.unflatten(0, (context.batch, context.seq))
                known[value.data_ptr()] = weights.source(x).flatten(0, 1)
            return (known[value.data_ptr()],) * 2

        return Span(STEPS, "own", run)

    own_impl(fuse=fuse)
    run = run_here(make_job("own"))["own"]
    assert (run.verdict, run.failed_stage) == ("fail", None)
    assert "second input" in run.reason


def test_an_output_buffer_that_is_reused_fails(own_kernels, make_job, run_here):
    buffers = {}
    own_kernels(mlp=lambda x, *rest: buffers.setdefault(x.shape, torch.empty_like(x)).copy_(eager.mlp(x, *rest)))
    assert "overwrote the tensor" in run_here(make_job("own"))["own"].reason


def test_the_first_of_two_wrong_stages_is_named(own_kernels, make_job, run_here):
    own_kernels(**dict(WRONG[fault] for fault in ("relu", "no mask")))
    run = run_here(make_job("own"))["own"]
    assert run.failed_stage == "attention"
    assert [span.steps[0] for span in run.spans if span.check.share > 1] == ["attention", "mlp"]


def test_what_cannot_run_is_not_called_wrong(own_kernels, make_job, run_here):
    own_kernels(qkv=lambda x, w, b: 1 / 0)
    runs = run_here(make_job("own", "libs", Variant("tuned", "eager", params={"qkv": {"tile": 1}})))
    assert [run.verdict for run in runs.values()] == ["error", "unsupported", "error"]
    assert "ZeroDivisionError at test_verifier.py:" in runs["own"].reason
    assert "params.qkv.tile" in runs["tuned"].reason
