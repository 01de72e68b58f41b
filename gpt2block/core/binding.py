"""Connects a stage function to its place in the block, by its family's signature."""

import functools

from torch import Tensor

from gpt2block.core.family import Hyperparameters, stage_of
from gpt2block.core.impl import StageFunction
from gpt2block.core.masking import attend
from gpt2block.core.span import ForwardContext, SpanFn
from gpt2block.core.spec import Spec, Weights


def bind(step: str, function: StageFunction, weights: Weights, spec: Spec) -> SpanFn:
    """One step of the block: `function` with its weights, its scalars, its tunables and its packed weights."""
    stage = stage_of(step)
    tensors = weights[step]
    signature = spec.family.signatures[stage]
    scalars = [getattr(spec, name) for name in signature.scalars]
    keywords = function.keywords(stage, spec)
    if function.pack:
        keywords["packed"] = function.pack(*tensors, **keywords)
    call = functools.partial(function.call, **keywords) if keywords else function.call

    def transform(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        return call(value, *tensors, *scalars), residual

    def add_to_residual(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        out = call(value, *tensors, residual, *scalars)
        return out, out

    def attention(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        q, k, v = split_heads(value, context.batch, context.seq, spec)
        if context.metadata is None:
            out = call(q, k, v, spec.causal, spec.scale)
        else:
            out = attend(call, q, k, v, spec.causal, spec.scale, context.metadata)
        return out.reshape(-1, spec.attention_width), residual

    if stage == "attention":
        return attention
    return add_to_residual if signature.adds_residual else transform


def split_heads(qkv: Tensor, batch: int, seq: int, hparams: Hyperparameters) -> tuple[Tensor, ...]:
    """The queries, keys and values, as `(batch, seq, heads, head_dim)` views."""
    heads = hparams.heads, hparams.kv_heads, hparams.kv_heads
    return qkv.reshape(batch, seq, -1, hparams.head_dim).split_with_sizes(heads, dim=2)
