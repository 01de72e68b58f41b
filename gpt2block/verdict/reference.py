"""Hugging Face's own modules, run for the whole block or for some of its steps."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache
from transformers.models.gpt2.modeling_gpt2 import eager_attention_forward

from gpt2block.contract import STEPS
from gpt2block.halves import fp16_products
from gpt2block.models.blocks import HFBlock
from gpt2block.verdict.history import History

SCORES_AT_ONCE = 2**26  # half a gigabyte in float64
TOKENS_AT_ONCE = 8192
IN_BANDS = "gpt2block_reference"


def attend_in_bands(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Hugging Face's written-out attention under an explicit mask, for as many queries at a time as fit."""
    (batch, heads, seq, _), keys = query.shape, key.shape[2]
    band, outputs = max(1, SCORES_AT_ONCE // (batch * heads * keys)), []
    for first in range(0, seq, band):
        queries = query[:, :, first : first + band]
        hidden = torch.finfo(query.dtype).min if module.is_causal else 0
        mask = query.new_full((queries.shape[2], keys), hidden).triu_(keys - seq + first + 1)
        outputs.append(eager_attention_forward(module, queries, key, value, mask[None, None], **options)[0])
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(IN_BANDS, attend_in_bands)


class Reference:
    """A copy of a block in `dtype`, with the attention that is written out in PyTorch."""

    def __init__(self, source: HFBlock, dtype: torch.dtype, causal: bool) -> None:
        self._block, self._dtype = copy.deepcopy(source).to(dtype), dtype
        self._block.attn.config._attn_implementation, self._block.attn.is_causal = IN_BANDS, causal
        self._attention = copy.deepcopy(self._block.attn, {id(p): p for p in self._block.parameters()})
        self._attention.c_attn = self._attention.c_proj = nn.Identity()

    def run(
        self, steps: Sequence[str], value: Tensor, residual: Tensor, history: History | None = None
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives `(batch, seq, features)`, a few rows at a time so that large batches fit.

        The results are fp32, whose rounding is far below the smallest unit of the verdict.
        """
        values, residuals = [], []
        for rows, past in groups(history.past if history else [0] * len(value), value.shape[1]):
            cache = None
            if history and past:
                cache = DynamicCache()
                k, v = (tensor[rows, :, :past].to(self._dtype) for tensor in (history.k, history.v))
                cache.update(k, v, self._block.attn.layer_idx)
            inputs = value[rows].to(self._dtype), residual[rows].to(self._dtype)
            with fp16_products(value.device, self._dtype == torch.float16):
                part_value, part_residual = self._steps(steps, *inputs, cache)
            values.append(part_value.float())
            residuals.append(part_residual.float())
        value = torch.cat(values)
        return value, value if ends_on_residual(steps) else torch.cat(residuals)

    def _steps(self, steps: Sequence[str], value: Tensor, residual: Tensor, cache: Any) -> tuple[Tensor, Tensor]:
        """The cache goes by position, since its keyword differs between Hugging Face's versions."""
        block = self._block
        if tuple(steps) == STEPS:
            value = block(value, cache)
            return value, value
        modules = {
            "ln_1": block.ln_1,
            "qkv": block.attn.c_attn,
            "attention": lambda qkv: self._attention(qkv, cache)[0],
            "proj": block.attn.c_proj,
            "ln_2": block.ln_2,
            "mlp": block.mlp,
        }
        for step in steps:
            value = modules[step](value)
            if ends_on_residual([step]):
                value = residual = value + residual
        return value, residual


def groups(pasts: Sequence[int], seq: int) -> Iterator[tuple[slice, int]]:
    """Neighbouring rows that have the same past, and that past."""
    end = 0
    for past, alike in itertools.groupby(pasts):
        start, end = end, end + len(list(alike))
        rows = max(1, TOKENS_AT_ONCE // (past + seq))
        yield from ((slice(first, min(first + rows, end)), past) for first in range(start, end, rows))


def ends_on_residual(steps: Sequence[str]) -> bool:
    return steps[-1] in ("proj", "mlp")
