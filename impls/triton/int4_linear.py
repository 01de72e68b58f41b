"""One linear layer with four-bit weights, for `torch.ops`."""

import torch
from torch import Tensor

from gpt2block.core import int4
from gpt2block.core.errors import Unsupported
from gpt2block.impls.triton import gemm, layer


def packed_shapes(outputs: int, inputs: int, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
    groups = outputs, int4.groups_in(inputs)
    return [((outputs, (inputs + 1) // 2), torch.uint8), (groups, torch.uint8), (groups, dtype), ((outputs,), dtype)]


def pack(weight: Tensor, bias: Tensor) -> list[Tensor | None]:
    packed = layer.pack(weight.T, bias, "int4")
    return [packed.weight, packed.zeros, packed.scale, packed.bias]


def linear(x: Tensor, packed: list[Tensor]) -> Tensor:
    if not x.is_cuda and x.dtype is torch.bfloat16:
        raise Unsupported("On a CPU, Triton's interpreter cannot compute in bf16. Use fp16.")
    codes, zeros, scales, bias = packed
    return gemm.linear(x, layer.Layer(codes, bias, "int4", scale=scales, zeros=zeros))
