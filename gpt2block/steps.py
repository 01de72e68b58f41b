"""Connects a stage function to its place in the block."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from gpt2block.bounds import attend
from gpt2block.contract import STAGE_OF, Bounds, Run, Shape, Spec, Weights

Kernel = Callable[..., Any]
SUPPLIED = ("matmul", "packed", "start", "length")  # keywords that belong to the contract, so never tunables


def bind(step: str, kernel: Kernel, weights: Weights, spec: Spec, pack: Kernel | None = None) -> Run:
    """One step of the block: `kernel` with its weights, its tunables and, from `pack`, its repacked weights."""
    stage, tensors = STAGE_OF[step], weights.of(step)
    require_tunables(stage, kernel, spec)
    keywords = declared(kernel, stage, spec)
    if pack:
        keywords["packed"] = pack(*tensors, **declared(pack, stage, spec))
    call = functools.partial(kernel, **keywords) if keywords else kernel
    heads, head_dim, causal, scale, eps = spec.heads, spec.head_dim, spec.causal, spec.scale, spec.eps

    def layernorm(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        return call(value, *tensors, eps), residual

    def qkv(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        return call(value, *tensors), residual

    def attention(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        q, k, v = value.reshape(*shape, 3, heads, head_dim).unbind(2)
        return call(q, k, v, causal, scale).reshape(-1, heads * head_dim), residual

    def bounded(value: Tensor, residual: Tensor, shape: Shape, bounds: Bounds | None = None) -> tuple[Tensor, Tensor]:
        q, k, v = value.reshape(*shape, 3, heads, head_dim).unbind(2)
        out = call(q, k, v, causal, scale) if bounds is None else attend(call, q, k, v, causal, scale, bounds)
        return out.reshape(-1, heads * head_dim), residual

    def added(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        out = call(value, *tensors, residual)
        return out, out

    if stage == "attention" and declares_bounds(kernel):
        return bounded
    return {"layernorm": layernorm, "qkv": qkv, "attention": attention, "proj": added, "mlp": added}[stage]


def chain(runs: Sequence[Run]) -> Run:
    """The given pieces, one after the other. It takes bounds if one of them does."""
    takers = [takes_bounds(piece) for piece in runs]

    def run(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        for piece in runs:
            value, residual = piece(value, residual, shape)
        return value, residual

    def bounded(value: Tensor, residual: Tensor, shape: Shape, bounds: Bounds | None = None) -> tuple[Tensor, Tensor]:
        for piece, takes in zip(runs, takers, strict=True):
            value, residual = piece(value, residual, shape, bounds) if takes else piece(value, residual, shape)
        return value, residual

    if len(runs) == 1:
        return runs[0]
    return bounded if any(takers) else run


def declares_bounds(attention: Kernel) -> bool:
    return {"start", "length"} <= inspect.signature(attention).parameters.keys()


def takes_bounds(run: Run) -> bool:
    return "bounds" in inspect.signature(run).parameters


def declared(kernel: Kernel, stage: str, spec: Spec) -> dict[str, Any]:
    """Those of `matmul` and the stage's tunables that `kernel` takes."""
    offered = {"matmul": spec.matmul, **spec.params.get(stage, {})}
    parameters = inspect.signature(kernel).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


def require_tunables(stage: str, kernel: Kernel, spec: Spec) -> None:
    """Refuses a tunable that `kernel` would ignore."""
    parameters = inspect.signature(kernel).parameters.values()
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known = [p.name for p in parameters if p.default is not p.empty and p.name not in SUPPLIED]
        reject_unknown(stage, spec.params.get(stage, {}), known)


def reject_unknown(stage: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            offer = f"It has {', '.join(known)}." if known else "It has none, so leave it out."
            raise ValueError(f"params.{stage}.{name} is not a tunable of the kernel that runs {stage}. {offer}")
