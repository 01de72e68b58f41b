"""`libs` for `impls/_fp8.py`: cuBLASLt's FP8 GEMMs, which take no GELU or residual, with Triton's kernels between."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import StageFunction
from gpt2block.impls._fp8 import Codes
from gpt2block.impls.triton.fp8 import TritonKernels
from gpt2block.impls.triton.layer import Layer
from gpt2block.native import torch_private

MULTIPLE = 16  # of both sides of a weight matrix


@dataclass(frozen=True)
class LibraryKernels(TritonKernels):
    plain_attention: StageFunction

    def pack(self, stage: str, weight: Tensor, bias: Tensor, /, **tunables: Any) -> Layer:
        if any(size % MULTIPLE for size in weight.shape):
            raise Unsupported(f"cuBLASLt's FP8 needs widths that are multiples of {MULTIPLE}. Use {stage}=triton.")
        return super().pack(stage, weight, bias)

    def linear(self, stage: str, x: Codes, layer: Layer, residual: Tensor | None = None, /, **tunables: Any) -> Tensor:
        """The libraries take a scale for each row only in bf16, and then want one for each column too."""
        assert layer.scale is not None
        if layer.bias.is_meta:  # only Triton's kernels are being compiled
            return layer.bias.new_empty(len(x.values), len(layer.bias))
        scales, bias = (x.scales, layer.scale), layer.bias
        if len(x.scales) > 1:
            scales, bias = (x.scales[:, None], layer.scale.repeat(1, len(bias))), bias.bfloat16()
        out = torch_private.scaled_mm(
            x.values, layer.weight.T, *scales, bias, out_dtype=bias.dtype, use_fast_accum=True
        )
        out = out.to(layer.bias.dtype)
        return out if residual is None else torch.add(out, residual, out=out)

    def linear_gelu(self, x: Codes, layer: Layer, scale: Tensor, then: Layer, /, **tunables: Any) -> Codes:
        return self.quantise(self.linear("mlp", x, layer), gelu=True, scale=scale)

    def attention(self, scale: Tensor) -> StageFunction:
        def attend(*args: Any, **keywords: Any) -> Tensor:
            return self.quantise(
                self.plain_attention.call(*args, **keywords).flatten(2).flatten(0, 1), scale=scale
            ).values

        return replace(self.plain_attention, call=attend)
