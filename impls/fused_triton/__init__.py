"""The fused block in Triton, for any card, from the kernels in impls/triton.

    row statistics, [LayerNorm + qkv], attention, [proj + residual]
    row statistics, [LayerNorm + fc + GELU], [out + residual]

Each LayerNorm is folded into the GEMM after it (fold.py), so the normalised rows never reach memory. From sm_90 up
each kernel starts while the one before it is still running (programmatic dependent launch, PDL).
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.family import stage_of
from gpt2block.core.impl import Impl
from gpt2block.core.planner import bind
from gpt2block.core.spec import ForwardContext, Span, SpanFn, Spec, Weights
from gpt2block.impls import _fp8
from gpt2block.impls import triton as stages
from gpt2block.impls.fused_triton.fold import fold, statistics_of
from gpt2block.impls.triton.fp8 import TritonKernels
from gpt2block.impls.triton.gemm import linear
from gpt2block.impls.triton.layer import pack
from gpt2block.native.library import dense
from gpt2block.native.triton_launch import compile_span

SPANS = (("ln_1", "qkv"), ("attention",), ("proj",), ("ln_2", "mlp"))


def check(stage: str, spec: Spec) -> None:
    if spec.launch == "single":
        raise Unsupported("fused_triton is a chain of kernels, and has no launch=single. Use launch=chain.")
    stages.check(stage, spec)


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps not in SPANS:
        return None
    return Span(steps, "fused_triton", prepare(steps, weights, spec), takes_metadata=True)


def prepare(steps: tuple[str, ...], weights: Weights, spec: Spec) -> SpanFn:
    if len(steps) == 1:
        return bind(steps[0], stages.FUNCTIONS[steps[0]], weights, spec)

    norm, stage = steps
    tunables = spec.tunables(stage)
    norm_tunables = dict(spec.tunables("layernorm"))
    weight, bias, *rest = weights[stage]
    folded = weights.keep(fold(weights[norm], weight, bias, spec.matmul))

    def normalised_gemm(value: Tensor, gelu: bool) -> Tensor:
        value = dense(value)  # once, for both kernels
        return linear(value, folded, None, gelu, statistics_of(value, spec.eps, norm_tunables), **tunables)

    if stage == "qkv":
        return lambda value, residual, context: (normalised_gemm(value, gelu=False), residual)
    last_layer = weights.keep(pack(rest[0], rest[1], spec.matmul))

    def mlp(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        out = linear(normalised_gemm(value, gelu=True), last_layer, residual, **tunables)
        return out, out

    return mlp


def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
    """The kernels of the span that ends in `stage`, so none for layernorm."""
    steps = next((steps for steps in SPANS if stage_of(steps[-1]) == stage), None)
    return compile_span(steps[0], lambda weights: prepare(steps, weights, spec), spec, context) if steps else []


IN_FP8: Impl = _fp8.make("fused_triton", TritonKernels(), replace(stages.IMPL, check=check))
IMPL = Impl(
    name="fused_triton",
    dispatch=lambda stage, spec: stages.IMPL if spec.precision.is_int4 else _fp8.instead(IN_FP8, spec),  # no fold
    check=check,
    fuse=fuse,
    fallback=stages.IMPL,
    triton_kernels=triton_kernels,
)
