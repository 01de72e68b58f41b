"""The block with FP8 linear layers, put together from one backend's kernels.

    LayerNorm → codes, qkv, attention → codes, proj        LayerNorm → codes, fc + GELU → codes, out

A LayerNorm sees whole rows, and scales each by its maximum. Attention and the GELU see only tiles, and need no more: a
LayerNorm's output has a norm of at most √width before its gain. That bounds the linear layer after it, a GELU of that
and attention's averages of that, from the weights alone. So those two scales are fixed when the block is built, and no
input can overflow them.

Nothing bounds the input of a stage that a swap has cut off, or the values in a cache. There, one more kernel quantises
each row by its own maximum.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gpt2block.core import fp8
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STEPS
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.nvtx import in_range
from gpt2block.core.planner import bind
from gpt2block.core.precision import FP8_PRECISIONS
from gpt2block.core.spec import ForwardContext, Span, SpanFn, Spec, Weights, chain
from gpt2block.native.triton_launch import compile_span

QKV, ATTENTION_SUBLAYER, MLP_SUBLAYER = STEPS[:2], STEPS[:4], STEPS[4:]
OLDEST_ARCH = 89
HEADROOM = 1 + 2**-3  # for the rounding of a layer's inputs, which is 2^-4 at most, and for that of 16-bit results


class Codes(NamedTuple):
    values: Tensor  # (rows, features) in FP8
    scales: Tensor  # fp32: one for each row, or one in all


def empty_codes(like: Tensor) -> Codes:
    return Codes(like.new_empty(like.shape, dtype=fp8.CODE), like.new_empty(len(like), dtype=torch.float32))


class Kernels(Protocol):
    """A backend's. `stage` says whose `tunables` those are. `then` is the layer that takes the result, to prefetch."""

    def pack(self, stage: str, weight: Tensor, bias: Tensor, /, **tunables: Any) -> Any: ...

    def quantise(self, x: Tensor, gelu: bool = False) -> Codes:
        """Each row by its own maximum."""

    def normalise(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, then: Any, /, **tunables: Any) -> Codes:
        """The same for the result of a LayerNorm."""

    def linear(
        self, stage: str, x: Codes, layer: Any, residual: Tensor | None = None, /, **tunables: Any
    ) -> Tensor: ...

    def linear_gelu(self, x: Codes, layer: Any, scale: Tensor, then: Any, /, **tunables: Any) -> Codes: ...

    def attention(self, scale: Tensor) -> StageFunction:
        """One whose result is codes of this scale."""


def output_bounds(norm: Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """Of each output of a linear layer behind a LayerNorm, by Cauchy-Schwarz."""
    gain, shift = (tensor.float()[:, None] for tensor in norm)
    weight = fp8.rounded_weight(weight.float())
    return HEADROOM * (len(weight) ** 0.5 * (gain * weight).norm(dim=0) + (shift * weight).abs().sum(0) + bias.abs())


@dataclass(frozen=True)
class Sublayers:
    """Scales are made before weights are packed, since a GEMM may read both before it waits for the previous kernel."""

    name: str
    kernels: Kernels
    attention: StageFunction  # in 16 bits

    def fuse(self, steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
        if steps == QKV:
            return Span(steps, self.name, self.norm_qkv(weights, spec))
        if steps == MLP_SUBLAYER:
            return Span(steps, self.name, self.norm_mlp(weights, spec))
        if steps != ATTENTION_SUBLAYER:
            return None
        first = Span(QKV, self.name, self.norm_qkv(weights, spec))
        second = Span(steps[2:], self.name, self.attention_proj(weights, spec), takes_metadata=True)
        return Span(steps, self.name, chain([first.run, second.run]), takes_metadata=True, parts=(first, second))

    def triton_kernels(self, stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
        """Those of the span that ends in `stage`."""
        spans = {
            "qkv": ("ln_1", self.norm_qkv),
            "proj": ("attention", self.attention_proj),
            "mlp": ("ln_2", self.norm_mlp),
        }
        if stage not in spans:
            return []
        step, prepare = spans[stage]
        return compile_span(step, lambda weights: prepare(weights, spec), spec, context)

    def norm(self, step: str, then: Any, weights: Weights, spec: Spec) -> Callable[[Tensor], Codes]:
        tunables = spec.tunables("layernorm")
        gain, shift = weights[step]
        return in_range(
            ["layernorm"], lambda x: self.kernels.normalise(x, gain, shift, spec.eps, then, **tunables), spec
        )

    def packed(self, stage: str, parameters: Sequence[Tensor], weights: Weights, spec: Spec) -> Any:
        return weights.keep(self.kernels.pack(stage, *parameters, **spec.tunables(stage)))

    def layer(self, stage: str, packed: Any, spec: Spec) -> Callable[..., Tensor]:
        """Takes codes, and a residual if there is one."""
        tunables = spec.tunables(stage)
        return in_range(
            [stage], lambda x, residual=None: self.kernels.linear(stage, x, packed, residual, **tunables), spec
        )

    def norm_qkv(self, weights: Weights, spec: Spec) -> SpanFn:
        packed = self.packed("qkv", weights["qkv"], weights, spec)
        norm, qkv = self.norm("ln_1", packed, weights, spec), self.layer("qkv", packed, spec)
        return lambda value, residual, context: (qkv(norm(value)), residual)

    def attention_proj(self, weights: Weights, spec: Spec) -> SpanFn:
        values = output_bounds(weights["ln_1"], *weights["qkv"])[-spec.kv_width :]
        scale = weights.keep(fp8.scale_for(values.amax().view(1)))
        proj = self.layer("proj", self.packed("proj", weights["proj"], weights, spec), spec)
        plain = bind("attention", self.attention, weights, spec)
        to_codes = bind("attention", self.kernels.attention(scale), weights, spec)

        def attend(qkv: Tensor, context: ForwardContext) -> Codes:
            if context.metadata and context.metadata.cache:
                return self.kernels.quantise(plain(qkv, qkv, context)[0])
            return Codes(to_codes(qkv, qkv, context)[0], scale)

        attend_in_range = in_range(["attention"], attend, spec)

        def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
            out = proj(attend_in_range(value, context), residual)
            return out, out

        return run

    def norm_mlp(self, weights: Weights, spec: Spec) -> SpanFn:
        layers, tunables = (weights["mlp"][:2], weights["mlp"][2:]), spec.tunables("mlp")
        scale = weights.keep(fp8.scale_for(output_bounds(weights["ln_2"], *layers[0]).amax().view(1)))
        first, second = (self.packed("mlp", parameters, weights, spec) for parameters in layers)
        norm = self.norm("ln_2", first, weights, spec)
        activate = in_range(["mlp"], lambda x: self.kernels.linear_gelu(x, first, scale, second, **tunables), spec)
        last = self.layer("mlp", second, spec)

        def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
            out = last(activate(norm(value)), residual)
            return out, out

        return run


@dataclass(frozen=True)
class Stages:
    """The linear stages alone, with the arguments of their 16-bit functions."""

    kernels: Kernels

    def pack(self, stage: str, /, *parameters: Tensor, matmul: str | None = None, **tunables: Any) -> list[Any]:
        pairs = zip(parameters[::2], parameters[1::2], strict=True)
        return [self.kernels.pack(stage, weight, bias, **tunables) for weight, bias in pairs]

    def run(
        self, stage: str, x: Tensor, /, *rest: Tensor, matmul: str | None = None, packed: Any = None, **tunables: Any
    ) -> Tensor:
        """`rest` has each layer's weight and bias, and then the residual if the stage adds one."""
        parameters, residual = (rest[:-1], rest[-1]) if len(rest) % 2 else (rest, None)
        *hidden, last = packed or self.pack(stage, *parameters, **tunables)
        codes = self.kernels.quantise(x)
        for layer in hidden:
            codes = self.kernels.quantise(self.kernels.linear(stage, codes, layer, **tunables), gelu=True)
        return self.kernels.linear(stage, codes, last, residual, **tunables)


def make(name: str, kernels: Kernels, plain: Impl, **declared: Any) -> Impl:
    """`plain` is the backend's 16-bit implementation, whose LayerNorm, attention and tunables stay as they are."""
    stages = Stages(kernels)
    linear = {
        stage: replace(
            plain.functions[stage],
            call=functools.partial(stages.run, stage),
            pack=functools.partial(stages.pack, stage),
        )
        for stage in ("qkv", "proj", "mlp")
    }
    sublayers = Sublayers(name, kernels, plain.functions["attention"])
    impl = Impl(
        name=name,
        check=plain.check,
        fuse=sublayers.fuse,
        functions={**plain.functions, **linear},
        precisions=FP8_PRECISIONS,
        triton_kernels=sublayers.triton_kernels,
    )
    return replace(impl, **declared)


def instead(impl: Impl, spec: Spec) -> Impl | None:
    """For the `dispatch` of a 16-bit implementation."""
    return impl if spec.precision.is_fp8 else None


def require_card(spec: Spec) -> None:
    if (spec.arch or 0) < OLDEST_ARCH:
        raise Unsupported(
            f"matmul=fp8 needs FP8 tensor cores, from sm_{OLDEST_ARCH} up, and this is {spec.where}. "
            "Leave matmul out, or emulate it with impl=eager."
        )
