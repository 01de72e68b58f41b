"""Hugging Face's own modules, run for the whole block or for some of its steps."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from gpt2block.core import fp8
from gpt2block.core.cpu_fp16 import fp16_gemms
from gpt2block.core.family import BLOCK, STEPS, BlockCall, HFBlock
from gpt2block.families import family_of
from gpt2block.verify.quantised import Change

SCORES_AT_ONCE = 2**26  # half a gigabyte in float64
TOKENS_AT_ONCE = 8192
IN_BANDS = "gpt2block_reference"
# (batch, keys), true for padding. It goes around a family's modules, which are called without a mask.
PADDED_KEYS: ContextVar[Tensor | None] = ContextVar("padded_keys", default=None)


def attend_in_bands(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Hugging Face's written-out attention under an explicit mask, for as many queries at a time as fit."""
    (batch, heads, seq, _), keys = query.shape, key.shape[2]
    band = max(1, SCORES_AT_ONCE // (batch * heads * keys))
    masked = max(torch.finfo(dtype).min for dtype in (query.dtype, torch.float32))  # some softmaxes run in fp32
    outputs = []
    for first in range(0, seq, band):
        queries = query[:, :, first : first + band]
        hidden = masked if module.is_causal else 0
        mask = query.new_full((queries.shape[2], keys), hidden).triu_(keys - seq + first + 1)[None, None]
        if (padded := PADDED_KEYS.get()) is not None:
            mask = torch.where(padded[:, None, None], masked, mask)
        outputs.append(module.eager_attention(module, queries, key, value, mask, **options)[0])
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(IN_BANDS, attend_in_bands)


class RoundingCache(DynamicCache):
    def __init__(self, scales: Sequence[float]) -> None:
        super().__init__()
        self._scales = scales

    def update(self, k: Tensor, v: Tensor, *args: Any, **keywords: Any) -> Any:
        return super().update(*map(fp8.as_cached, (k, v), self._scales), *args, **keywords)


class Reference:
    """A copy of a block in `dtype`, with the attention that is written out in PyTorch, and with some `changes`."""

    def __init__(self, source: HFBlock, dtype: torch.dtype, causal: bool, changes: Sequence[Change] = ()) -> None:
        family = family_of(source)
        block = copy.deepcopy(source).to(dtype)
        for change in changes:
            change(block)
        attention = block.get_submodule(family.attention)
        attention.config._attn_implementation = IN_BANDS
        attention.is_causal = causal
        attention.eager_attention = family.classes_of(block).eager_attention
        self.block = block
        self._modules = {**family.reference(block), BLOCK: family.stock(block)}
        self._layer = attention.layer_idx
        self._dtype = dtype

    def run(
        self,
        steps: Sequence[str],
        value: Tensor,
        residual: Tensor,
        kv: Sequence[Tensor] = (),
        pasts: Sequence[int] = (),
        starts: Sequence[int] = (),
        kv_scales: Sequence[float] = (),
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives `(batch, seq, features)`, a few rows at a time so that large batches fit.

        `kv` has `(batch, capacity, kv_heads, head_dim)` keys and values, of which each row has filled its `pasts`.
        RoPE's positions count on from those, with or without `kv`.
        With `kv_scales`, the new keys and values are rounded to FP8.
        The keys before a row's `starts` are masked, and the results at those positions mean nothing.
        The results are fp32, whose rounding is far below the smallest unit of the verdict.
        """
        values, residuals = [], []
        for rows, past in groups(pasts or [0] * len(value), value.shape[1]):
            cache = RoundingCache(kv_scales) if kv_scales else DynamicCache() if past and kv else None
            padded = left_padding(starts[rows], past + value.shape[1], value.device) if starts else None
            if past and kv:
                k, v = (tensor[rows, :past].transpose(1, 2).to(self._dtype) for tensor in kv)
                if padded is not None:  # a probability of zero does not cancel a NaN
                    k, v = (tensor.masked_fill(padded[:, None, :past, None], 0) for tensor in (k, v))
                DynamicCache.update(cache, k, v, self._layer)
            inputs = value[rows].to(self._dtype), residual[rows].to(self._dtype)
            call = BlockCall(cache, positions=torch.arange(past, past + value.shape[1], device=value.device)[None])
            with fp16_gemms(value.device, self._dtype == torch.float16), masking(padded):
                part_value, part_residual = self._steps(steps, *inputs, call)
            values.append(part_value.float())
            residuals.append(part_residual.float())
        value = torch.cat(values)
        return value, value if ends_on_residual(steps) else torch.cat(residuals)

    def _steps(self, steps: Sequence[str], value: Tensor, residual: Tensor, call: BlockCall) -> tuple[Tensor, Tensor]:
        if tuple(steps) == STEPS:
            value = self._modules[BLOCK](value, call)
            return value, value
        for step in steps:
            value = self._modules[step](value, call)
            if ends_on_residual([step]):
                value = residual = value + residual
        return value, residual


def left_padding(starts: Sequence[int], positions: int, device: torch.device) -> Tensor:
    """A `(batch, positions)` mask of what comes before each row's start."""
    return torch.arange(positions, device=device) < torch.tensor(starts, device=device)[:, None]


@contextlib.contextmanager
def masking(padded_keys: Tensor | None) -> Iterator[None]:
    token = PADDED_KEYS.set(padded_keys)
    try:
        yield
    finally:
        PADDED_KEYS.reset(token)


def groups(pasts: Sequence[int], seq: int) -> Iterator[tuple[slice, int]]:
    """Neighbouring rows that have the same past, and that past."""
    end = 0
    for past, alike in itertools.groupby(pasts):
        start, end = end, end + len(list(alike))
        rows = max(1, TOKENS_AT_ONCE // (past + seq))
        yield from ((slice(first, min(first + rows, end)), past) for first in range(start, end, rows))


def ends_on_residual(steps: Sequence[str]) -> bool:
    return steps[-1] in ("proj", "mlp")
