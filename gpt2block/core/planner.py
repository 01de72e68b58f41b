"""Turns a choice of implementation for each stage or fusion into the spans that run."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt2block.core import nvtx, registry
from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import ACTIVATIONS, BLOCK, FUSIONS, STEPS, Hyperparameters, Signature, stage_of
from gpt2block.core.fusions import keys_by_step, require_tuned
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.masking import attend
from gpt2block.core.packed import PackedWeights
from gpt2block.core.paged_cache import PagedCache, attend_in_pages
from gpt2block.core.positions import Positions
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
    owners: Mapping[str, Impl]  # by stage or fusion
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
        if not span.takes_metadata and (key := keys_by_step(self.owners)["attention"]) in FUSIONS:
            raise Unsupported(
                f"{key}={span.name} takes no sequence lengths, so it cannot run with padding or a cache. Give "
                f"{self.spec.family.signature(key).function} the keywords start=None and length=None, or leave it out."
            )
        if not span.takes_metadata:
            raise Unsupported(
                f"The attention of {span.name} takes no sequence lengths, so it cannot run with padding or a cache. "
                "Give an attention function the keywords start=None and length=None, or use attention=eager."
            )
        if cache is not None and cache not in self.attention_impl.caches:
            raise Unsupported(f"The attention of {span.name} takes no {cache} cache. Use another implementation's.")


def assign(choices: Mapping[str, Impl], spec: Spec) -> dict[str, Impl]:
    """The implementation that serves each stage or fusion on this card and in this case."""
    if spec.tunables(BLOCK) and not any(impl.whole_block for impl in choices.values()):
        raise UsageError("params.block tunes a file that runs the whole block, and there is none. Name a stage.")
    require_tuned(spec.params, choices)
    owners = {key: owner(impl, key, spec) for key, impl in choices.items()}
    if spec.launch == "single" and not any(impl.single_launch for impl in owners.values()):
        if spec.precision.is_quantised:
            raise Unsupported(f"launch=single has no kernel for {spec.precision.setting}. Use launch=auto.")
        raise Unsupported("launch=single belongs to fused, which runs no stage here. Use impl=fused, or launch=auto.")
    return owners


def owner(impl: Impl, stage: str, spec: Spec) -> Impl:
    """`impl`, or the backend that it dispatches to. Raises Unsupported if that does not cover the case."""
    if impl.families is not None and (family := spec.family.name) not in impl.families:
        if not (port := registry.port(impl.name, family)):
            raise Unsupported(f"{impl.name} has no kernels for {family} blocks. Use another for {stage}.")
        return owner(port, stage, spec)
    if backend := impl.dispatch(stage, spec):
        return owner(backend, stage, spec)
    if (spec := impl.sees([stage], spec)).precision not in impl.precisions:
        raise Unsupported(f"{impl.name} does not run in {spec.precision}. Use another for {stage}.")
    impl.check(stage, spec)
    return impl


def plan(owners: Mapping[str, Impl], weights: Weights, spec: Spec) -> Plan:
    pieces = list(cover_block(owners, weights, spec))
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


def cover_block(owners: Mapping[str, Impl], weights: Weights, spec: Spec) -> Iterator[tuple[Impl, Span]]:
    """A fusion is one span. Neighbouring stages that have one owner are that owner's to cover."""
    keys = keys_by_step(owners)
    runs = groupby(STEPS, key=lambda step: (owners[keys[step]], keys[step] if keys[step] in FUSIONS else None))
    for (impl, fusion), steps in runs:
        if fusion:
            yield on_function(impl, fusion, weights, spec)
        else:
            yield from cover(impl, tuple(steps), weights, spec)


def cover(impl: Impl, steps: tuple[str, ...], weights: Weights, spec: Spec) -> Iterator[tuple[Impl, Span]]:
    """Covers `steps` from left to right, each time with the widest span that `impl` has."""
    while steps:
        ran_by, span = widest(impl, steps, weights, spec)
        yield ran_by, span
        steps = steps[len(span.steps) :]


def widest(impl: Impl, steps: tuple[str, ...], weights: Weights, spec: Spec) -> tuple[Impl, Span]:
    for count in range(len(steps), 0, -1):
        if span := impl.fuse(steps[:count], weights, impl.sees(steps[:count], spec)):
            return impl, span
    return on_function(impl, steps[0], weights, spec)


def on_function(impl: Impl, name: str, weights: Weights, spec: Spec) -> tuple[Impl, Span]:
    """The span of one step or one fusion, on the function that `impl` has for it, or else on its fallback."""
    key, steps = stage_of(name), FUSIONS.get(name, (name,))
    if function := impl.functions.get(spec.family.signature(key).function):
        run = bind(name, function, weights, spec)
        span = Span(steps, impl.name, run, takes_metadata=function.takes_lengths, from_file=impl.from_file)
        return impl, replace(span, reads_matrices=function.reads_matrices)
    if impl.fallback is None:
        raise Unsupported(f"{impl.name} has no kernel for {key}. Name another, as in {key}=eager.")
    return widest(owner(impl.fallback, key, spec), steps, weights, spec)


def bind(name: str, function: StageFunction, weights: Weights, spec: Spec) -> SpanFn:
    """One step or one fusion: `function` with its weights, its scalars, its tunables and its packed weights."""
    key, steps = stage_of(name), FUSIONS.get(name, (name,))
    signature = spec.family.signature(key)
    tensors = [tensor for step in steps for tensor in weights[step]]
    keywords = function.keywords(key, spec)
    if function.pack:
        keywords["packed"] = weights.keep(function.pack(*tensors, **keywords))
    call = functools.partial(function.call, **keywords) if keywords else function.call
    with_cache = functools.partial(function.with_cache, **keywords) if function.with_cache else None
    paged = functools.partial(function.paged, **keywords) if function.paged else None
    before, after = fixed_arguments(signature, tensors, spec)
    ends_on_residual = spec.family.signature(stage_of(steps[-1])).adds_residual

    def transform(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        out = call(value, *before)
        return out, out if ends_on_residual else residual

    def with_positions(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        return call(value, *before, positions.of(context), *after), residual

    def add_to_residual(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        out = call(value, *before, residual, *after)
        return out if signature.returns_residual else (out, out)

    def attention(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        q, k, v = split_heads(value, context.batch, context.seq, spec)
        if context.metadata is None:
            out = call(q, k, v, spec.causal, spec.scale)
        elif not with_cache or (out := with_cache(q, k, v, spec.causal, spec.scale, context.metadata)) is None:
            if paged and isinstance(context.metadata.cache, PagedCache):
                out = attend_in_pages(paged, q, k, v, spec.causal, spec.scale, context.metadata)
            else:
                out = attend(call, q, k, v, spec.causal, spec.scale, context.metadata)
        return out.reshape(-1, spec.attention_width), residual

    def attention_to_residual(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        q, k, v = split_heads(value, context.batch, context.seq, spec)
        if context.metadata is None:
            out = call(q, k, v, *before, residual, *after)
        else:
            kernel = as_attention(call, *tensors, residual, *after)
            out = attend(kernel, q, k, v, spec.causal, spec.scale, context.metadata).reshape(residual.shape)
        return out, out

    if steps[0] == "attention":
        return attention_to_residual if signature.adds_residual else attention
    if "positions" in signature.tensors:
        positions = Positions(weights)
        return with_positions
    return add_to_residual if signature.adds_residual else transform


def fixed_arguments(signature: Signature, weights: list[Tensor], spec: Spec) -> tuple[list[Any], list[Any]]:
    """The weights and scalars that come before the residual or the positions, if any, and those that come after."""
    unused = iter(weights)
    sides: tuple[list[Any], list[Any]] = [], []
    side = sides[0]
    for name in signature.arguments:
        if name in ("residual", "positions"):
            side = sides[1]
        elif name not in ACTIVATIONS:
            side.append(getattr(spec, name) if name in signature.scalars else next(unused))
    return sides


def as_attention(fused: Callable[..., Tensor], *rest: Any) -> Callable[..., Tensor]:
    """A fusion that starts with attention, in the form that `attend` takes. Each of its rows counts as one head."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, **lengths: Tensor | None) -> Tensor:
        return fused(q, k, v, causal, scale, *rest, **lengths).view(*q.shape[:2], 1, -1)

    return kernel


def split_heads(qkv: Tensor, batch: int, seq: int, hparams: Hyperparameters) -> tuple[Tensor, ...]:
    """The queries, keys and values, as `(batch, seq, heads, head_dim)` views."""
    heads = hparams.heads, hparams.kv_heads, hparams.kv_heads
    return qkv.reshape(batch, seq, -1, hparams.head_dim).split_with_sizes(heads, dim=2)
