"""The fused block in Triton, for any card, from the kernels in impls/triton.

    row statistics, [LayerNorm + qkv], attention, [proj + residual]
    row statistics, [LayerNorm + fc + GELU], [out + residual]

Each LayerNorm is folded into the product after it (fold.py), so the normalised rows never reach memory. From sm_90 up
the launches are dependent: each starts while the one before it is still running.
"""

from typing import Any

from torch import Tensor

from gpt2block.contract import STAGE_OF, Run, Shape, Span, Spec, Unsupported, Weights
from gpt2block.impls import triton as stages
from gpt2block.impls.fused_triton.fold import fold, statistics_of
from gpt2block.impls.triton.gemm import linear
from gpt2block.impls.triton.launch import compile_run, dense
from gpt2block.impls.triton.layer import pack
from gpt2block.steps import bind

FALLBACK = "triton"
SPANS = (("ln_1", "qkv"), ("attention",), ("proj",), ("ln_2", "mlp"))


def check(stage: str, spec: Spec) -> None:
    if spec.launch == "single":
        raise Unsupported("fused_triton is a chain of kernels, and has no launch=single. Use launch=chain.")
    stages.check(stage, spec)


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    return Span(steps, "fused_triton", prepare(steps, weights, spec)) if steps in SPANS else None


def prepare(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Run:
    if steps == ("attention",):
        return bind("attention", stages.attention, weights, spec)
    if steps == ("proj",):
        return bind("proj", stages.proj, weights, spec, stages.pack_proj)

    norm, stage = steps
    tunables, norm_tunables = spec.params.get(stage, {}), dict(spec.params.get("layernorm", {}))
    weight, bias, *rest = weights.of(stage)
    folded = fold(weights.of(norm), weight, bias, spec.matmul)

    def normalised_product(value: Tensor, gelu: bool) -> Tensor:
        value = dense(value)  # once, for both kernels
        return linear(value, folded, None, gelu, statistics_of(value, spec.eps, norm_tunables), **tunables)

    if stage == "qkv":
        return lambda value, residual, shape: (normalised_product(value, gelu=False), residual)
    closing = pack(rest[0], rest[1], spec.matmul)

    def mlp(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        out = linear(normalised_product(value, gelu=True), closing, residual, **tunables)
        return out, out

    return mlp


def compiled_kernels(stage: str, spec: Spec, batch: int, seq: int) -> list[Any]:
    """The kernels of the span that ends in `stage`, so none for layernorm. Needs no GPU."""
    steps = next((steps for steps in SPANS if STAGE_OF[steps[-1]] == stage), None)
    return compile_run(steps[0], lambda weights: prepare(steps, weights, spec), spec, batch, seq) if steps else []
