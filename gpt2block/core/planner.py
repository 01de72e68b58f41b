"""Turns a choice of implementation for each stage into the spans that run."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from gpt2block.core import nvtx
from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import BLOCK, STEPS, Hyperparameters, stage_of
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.masking import attend
from gpt2block.core.packed import PackedWeights
from gpt2block.core.spec import ForwardContext, Span, SpanFn, Spec, Weights


class Steps(NamedTuple):
    """A span runs at its first step. Its other steps are `already_run`."""

    ln_1: SpanFn
    qkv: SpanFn
    attention: SpanFn
    proj: SpanFn
    ln_2: SpanFn
    mlp: SpanFn


def already_run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
    return value, residual


@dataclass(frozen=True, eq=False)
class Plan:
    spec: Spec
    dtype: torch.dtype
    device: torch.device
    weights: Weights
    packed: PackedWeights
    owners: Mapping[str, Impl]  # by stage
    spans: tuple[Span, ...]
    steps: Steps
    traceable: bool  # as in `Impl`
    attention: Span  # the one that holds that step
    attention_impl: Impl  # which made that span

    def require_metadata(self, cache: str | None) -> None:
        """Raises Unsupported unless attention serves padding, and a cache of this layout if one is named."""
        span = self.attention
        if not span.takes_metadata and span.steps == STEPS:
            raise Unsupported(
                f"{span.name} runs the whole block, so it cannot run with padding or a cache. "
                "Run it without them, as in context=0 padding=0, or swap your kernels in as stages, as in mlp=FILE."
            )
        if not span.takes_metadata:
            raise Unsupported(
                f"The attention of {span.name} takes no sequence lengths, so it cannot run with padding or a cache. "
                "Give an attention function the keywords start=None and length=None, or use attention=eager."
            )
        if cache is not None and cache not in self.attention_impl.caches:
            raise Unsupported(f"The attention of {span.name} takes no {cache} cache. Use another implementation's.")


def assign(choices: Mapping[str, Impl], spec: Spec) -> dict[str, Impl]:
    """The implementation that serves each stage on this card and in this case."""
    if spec.tunables(BLOCK) and not any(impl.whole_block for impl in choices.values()):
        raise UsageError("params.block tunes a file that runs the whole block, and there is none. Name a stage.")
    owners = {stage: owner(impl, stage, spec) for stage, impl in choices.items()}
    if spec.launch == "single" and not any(impl.single_launch for impl in owners.values()):
        raise Unsupported("launch=single belongs to fused, which runs no stage here. Use impl=fused, or launch=auto.")
    return owners


def owner(impl: Impl, stage: str, spec: Spec) -> Impl:
    """`impl`, or the backend that it dispatches to. Raises Unsupported if that does not cover the case."""
    if backend := impl.dispatch(stage, spec):
        return owner(backend, stage, spec)
    if spec.family.name not in impl.families:
        raise Unsupported(f"{impl.name} has no kernels for {spec.family.name} blocks. Use another for {stage}.")
    if spec.precision not in impl.precisions:
        raise Unsupported(f"{impl.name} does not run in {spec.precision}. Use another for {stage}.")
    impl.check(stage, spec)
    return impl


def plan(owners: Mapping[str, Impl], weights: Weights, spec: Spec) -> Plan:
    runs = groupby(STEPS, key=lambda step: owners[stage_of(step)])
    pieces = [piece for impl, steps in runs for piece in cover(impl, tuple(steps), weights, spec)]
    impl, attention = next(piece for piece in pieces if "attention" in piece[1].steps)
    spans = tuple(nvtx.annotated(span, spec) for _, span in pieces)
    starting_at = {span.steps[0]: span.run for span in spans}
    like = weights["qkv"][0]
    return Plan(
        spec=spec,
        dtype=like.dtype,
        device=like.device,
        weights=weights,
        packed=PackedWeights(weights.kept, weights.parameters),
        owners=owners,
        spans=spans,
        steps=Steps(*(starting_at.get(step, already_run) for step in STEPS)),
        traceable=all(ran_by.traceable for ran_by, _ in pieces),
        attention=attention,
        attention_impl=impl,
    )


def cover(impl: Impl, steps: tuple[str, ...], weights: Weights, spec: Spec) -> Iterator[tuple[Impl, Span]]:
    """Covers `steps` from left to right, each time with the widest span that `impl` has."""
    while steps:
        ran_by, span = widest(impl, steps, weights, spec)
        yield ran_by, span
        steps = steps[len(span.steps) :]


def widest(impl: Impl, steps: tuple[str, ...], weights: Weights, spec: Spec) -> tuple[Impl, Span]:
    for count in range(len(steps), 0, -1):
        if span := impl.fuse(steps[:count], weights, spec):
            return impl, span
    stage = stage_of(steps[0])
    if function := impl.functions.get(spec.family.signatures[stage].function):
        run = bind(steps[0], function, weights, spec)
        return impl, Span(steps[:1], impl.name, run, takes_metadata=function.takes_lengths, from_file=impl.from_file)
    if impl.fallback is None:
        raise Unsupported(f"{impl.name} has no kernel for {stage}. Name another, as in {stage}=eager.")
    return widest(owner(impl.fallback, stage, spec), steps[:1], weights, spec)


def bind(step: str, function: StageFunction, weights: Weights, spec: Spec) -> SpanFn:
    """One step of the block: `function` with its weights, its scalars, its tunables and its packed weights."""
    stage = stage_of(step)
    tensors = weights[step]
    signature = spec.family.signatures[stage]
    scalars = [getattr(spec, name) for name in signature.scalars]
    keywords = function.keywords(stage, spec)
    if function.pack:
        keywords["packed"] = weights.keep(function.pack(*tensors, **keywords))
    call = functools.partial(function.call, **keywords) if keywords else function.call
    with_cache = functools.partial(function.with_cache, **keywords) if function.with_cache else None

    def transform(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        return call(value, *tensors, *scalars), residual

    def add_to_residual(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        out = call(value, *tensors, residual, *scalars)
        return out, out

    def attention(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        q, k, v = split_heads(value, context.batch, context.seq, spec)
        if context.metadata is None:
            out = call(q, k, v, spec.causal, spec.scale)
        elif not with_cache or (out := with_cache(q, k, v, spec.causal, spec.scale, context.metadata)) is None:
            out = attend(call, q, k, v, spec.causal, spec.scale, context.metadata)
        return out.reshape(-1, spec.attention_width), residual

    if stage == "attention":
        return attention
    return add_to_residual if signature.adds_residual else transform


def split_heads(qkv: Tensor, batch: int, seq: int, hparams: Hyperparameters) -> tuple[Tensor, ...]:
    """The queries, keys and values, as `(batch, seq, heads, head_dim)` views."""
    heads = hparams.heads, hparams.kv_heads, hparams.kv_heads
    return qkv.reshape(batch, seq, -1, hparams.head_dim).split_with_sizes(heads, dim=2)
