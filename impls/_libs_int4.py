"""The linear layers of `libs` with four-bit weights: PyTorch's own kernel, on our codes."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core import int4
from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import StageFunction
from gpt2block.core.spec import Spec
from gpt2block.native import torch_private

SMALLEST_GROUP = 32
MIDDLE_CODE = 8  # PyTorch's weight is (code - 8) * scale + offset


class Layer(NamedTuple):
    codes: Tensor
    group: int
    scales_and_offsets: Tensor
    bias: Tensor | None


def check(stage: str, spec: Spec) -> None:
    if spec.dtype != "bf16" or any(
        size % SMALLEST_GROUP for size in (spec.width, spec.inner, spec.attention_width, spec.kv_width)
    ):
        raise Unsupported(
            f"PyTorch's int4 needs dtype=bf16, and widths that are multiples of {SMALLEST_GROUP}. Use {stage}=triton."
        )


def pack(weight: Tensor, bias: Tensor | None) -> Layer:
    """`weight` is `(out, in)`. PyTorch has no short group, so where there is one all are cut to its size."""
    (codes, zeros, scales), inputs = int4.quantise(weight), weight.shape[1]
    group = math.gcd(inputs, int4.GROUP_SIZE)
    pairs = torch.stack([scales, ((MIDDLE_CODE - zeros.float()) * scales).to(scales.dtype)], 2)
    pairs = pairs.repeat_interleave(int4.GROUP_SIZE // group, 1)[:, : inputs // group].transpose(0, 1).contiguous()
    return Layer(torch_private.pack_int4(codes[:, ::2] << 4 | codes[:, 1::2], group // 16), group, pairs, bias)


def linear(x: Tensor, layer: Layer, residual: Tensor | None = None) -> Tensor:
    out = torch_private.int4_mm(x.contiguous(), layer.codes, layer.group, layer.scales_and_offsets)
    for term in (layer.bias, residual):
        if term is not None:
            out += term
    return out


def pack_layers(*parameters: Tensor, **_: Any) -> list[Layer]:
    """GPT-2's weights and biases."""
    return [pack(weight.T, bias) for weight, bias in zip(parameters[::2], parameters[1::2], strict=True)]


def run_layers(x: Tensor, *given: Tensor, packed: list[Layer], **_: Any) -> Tensor:
    """One of GPT-2's linear stages. `given` has each layer's weight and bias, and then the residual if it adds one."""
    for layer in packed[:-1]:
        x = F.gelu(linear(x, layer), approximate="tanh")
    return linear(x, packed[-1], given[-1] if len(given) % 2 else None)


FUNCTIONS = dict.fromkeys(("qkv", "proj", "mlp"), StageFunction(run_layers, pack_layers))
