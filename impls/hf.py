"""Hugging Face's own block, as one span. It cannot be cut, so `eager` runs what is left around a swap."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STEPS, BlockCall, Family, stage_of
from gpt2block.core.impl import Impl
from gpt2block.core.masking import fill_nan, valid_keys, visible_keys
from gpt2block.core.nvtx import RangeSwitch
from gpt2block.core.positions import Positions
from gpt2block.core.spec import AttentionMetadata, ForwardContext, Span, Spec, Weights
from gpt2block.impls import eager
from gpt2block.impls._pytorch import applies_matmul, check, reject_params


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps != STEPS:
        return None
    reject_params(steps, spec)
    family = spec.family
    block = inference_twin(weights.source, family, spec.causal)
    stock = family.stock(block)
    counter = Positions(weights) if family.takes_positions else None
    # SDPA and FlashAttention read `is_causal`. The others attend to every token unless they are given a mask.
    implementation = family.config_of(block)._attn_implementation
    needs_mask = spec.causal and implementation != "sdpa" and "flash" not in implementation
    ranges = StageRanges(block, spec)

    @applies_matmul
    def forward(x: Tensor, context: ForwardContext, *, matmul: str) -> Tensor:
        if counter:
            ranges.begin("qkv")
        metadata, positions = context.metadata, counter.of(context).view(x.shape[:2]) if counter else None
        if metadata is None:
            if not needs_mask:
                return stock(x, BlockCall(positions=positions))
            ranges.begin("attention")
            return stock(x, BlockCall(None, causal_mask(x), positions))
        if implementation not in ("sdpa", "eager"):
            raise Unsupported(
                f"impl=hf passes padding and caches as a mask, which {implementation} does not take. "
                "Load the model with attn_implementation='sdpa'."
            )
        ranges.begin("attention")
        cache = MaskedCache(metadata, x, spec.causal)
        out = stock(x, BlockCall(cache, cache.mask, positions))
        if cache.overflows is None:
            return out
        ranges.begin("attention")
        return fill_nan(out, cache.overflows)

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = value.unflatten(0, (context.batch, context.seq))
        try:
            with torch.no_grad():
                out = forward(x, context, matmul=spec.matmul).flatten(0, 1)
        finally:
            ranges.end()
        return out, out

    return Span(steps, "hf", run, takes_metadata=True)


class StageRanges:
    """For a profiler, hooks that start each stage's range. It lasts until the next, so it holds the residual addition.

    Where no profiler listens, the block gets no hooks.
    """

    def __init__(self, block: Any, spec: Spec) -> None:
        self._switch = RangeSwitch(spec.open_range) if spec.open_range else None
        if self._switch is None:
            return

        def layer(key: str) -> Any:
            return block.get_submodule(key.rpartition(".")[0])

        for step, keys in spec.family.parameters.items():
            if keys:
                layer(keys[0]).register_forward_pre_hook(functools.partial(self.begin, stage_of(step)))
        *_, last = (key for key, shape in spec.family.weight_shapes("qkv", spec).items() if len(shape) == 2)
        layer(last).register_forward_hook(functools.partial(self.begin, "attention"))  # which gets RoPE too

    def begin(self, stage: str, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._switch:
            self._switch.to(stage)

    def end(self) -> None:
        if not torch.compiler.is_compiling() and self._switch:
            self._switch.close()


class MaskedCache:
    """Presents padding and our cache as the cache and the mask that Hugging Face's attention takes.

    It adds a last key and value of zeros, which only the queries that see nothing else attend to.
    """

    def __init__(self, metadata: AttentionMetadata, x: Tensor, causal: bool) -> None:
        cache = self._cache = metadata.cache
        past = None if cache is None else cache.past
        seq = x.shape[1]
        self._valid = valid_keys(seq if cache is None else cache.capacity, metadata.start, metadata.length, x.device)
        if past is not None:
            self._valid = self._valid & valid_keys(self._valid.shape[1], None, past + seq, x.device)
        visible = visible_keys(self._valid, seq, 0 if past is None else past, causal)
        visible = torch.cat([visible, ~visible.any(-1, keepdim=True)], -1)
        self.mask = x.new_zeros(visible.shape).masked_fill_(~visible, float("-inf"))
        self.overflows: Tensor | None = None

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        if self._cache is not None:
            _filled, self.overflows = self._cache.append(k.transpose(1, 2), v.transpose(1, 2))
            k, v = (tensor.transpose(1, 2) for tensor in self._cache.gather())
        return tuple(F.pad(tensor.where(self._valid[:, None, :, None], 0), (0, 0, 0, 1)) for tensor in (k, v))


def inference_twin(source: Any, family: Family, causal: bool) -> Any:
    """The same parameters in a block of our own, so that turning dropout off leaves the caller's block as it was."""
    twin = copy.deepcopy(source, memo={id(parameter): parameter for parameter in source.parameters()})
    attention = getattr(twin, family.attention)
    attention.is_causal = causal
    attention.config._attn_implementation = attention.config._attn_implementation or "eager"  # unset in a bare block
    return twin.eval()


def causal_mask(x: Tensor) -> Tensor:
    seq = x.shape[1]
    return x.new_full((1, 1, seq, seq), float("-inf")).triu_(1)


IMPL = Impl(name="hf", check=check, fuse=fuse, fallback=eager.IMPL, families=None, traceable=True)
