"""Hugging Face's own modules, run for the whole block or for some of its steps."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpt2block.contract import STEPS
from gpt2block.models.blocks import HFBlock, attention_mask

SCORES_AT_ONCE = 2**26  # half a gigabyte in float64
TOKENS_AT_ONCE = 8192


class Reference:
    """A copy of a block in `dtype`, with the attention that is written out in PyTorch."""

    def __init__(self, source: HFBlock, dtype: torch.dtype, causal: bool) -> None:
        self._block, self._dtype, self._causal = copy.deepcopy(source).to(dtype), dtype, causal
        self._block.attn.config._attn_implementation = "eager"
        self._attention = copy.deepcopy(self._block.attn, {id(p): p for p in self._block.parameters()})
        self._attention.c_attn = self._attention.c_proj = nn.Identity()

    def run(self, steps: Sequence[str], value: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and gives `(batch, seq, features)`, a few rows at a time so that large batches fit.

        The results are fp32, whose rounding is far below the smallest unit of the verdict.
        """
        seq = value.shape[1]
        rows = max(1, min(SCORES_AT_ONCE // (self._block.attn.num_heads * seq * seq), TOKENS_AT_ONCE // seq))
        values, residuals = [], []
        for part in zip(value.split(rows), residual.split(rows), strict=True):
            part_value, part_residual = self._steps(steps, *(tensor.to(self._dtype) for tensor in part))
            values.append(part_value.float())
            residuals.append(part_residual.float())
        value = torch.cat(values)
        return value, value if ends_on_residual(steps) else torch.cat(residuals)

    def _steps(self, steps: Sequence[str], value: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        block = self._block
        if tuple(steps) == STEPS:
            value = block(value, attention_mask=attention_mask(value, self._causal))
            return value, value
        modules = {
            "ln_1": block.ln_1,
            "qkv": block.attn.c_attn,
            "attention": lambda qkv: self._attention(qkv, attention_mask=attention_mask(qkv, self._causal))[0],
            "proj": block.attn.c_proj,
            "ln_2": block.ln_2,
            "mlp": block.mlp,
        }
        for step in steps:
            value = modules[step](value)
            if ends_on_residual([step]):
                value = residual = value + residual
        return value, residual


def ends_on_residual(steps: Sequence[str]) -> bool:
    return steps[-1] in ("proj", "mlp")
