"""A linear layer's weights, repacked once into the form that the GEMM kernel reads."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core import int4
from gpt2block.core.errors import Unsupported
from gpt2block.core.precision import dtype_name, torch_dtype
from gpt2block.native.library import dense


@dataclass(frozen=True)
class Layer:
    weight: Tensor  # in the operand type; (out, in), but (in, out) for exact fp32
    bias: Tensor
    matmul: str
    column_sums: Tensor | None = None  # of `weight`, where a LayerNorm is applied after the GEMM
    scale: Tensor | None = None  # of FP8 codes, or of int4's groups
    zeros: Tensor | None = None  # of those groups. A byte of `weight` then has two inputs, the first in its low half


def pack(weight: Tensor, bias: Tensor, matmul: str | None) -> Layer:
    """Tensor cores read both operands along K. Exact fp32 does without them, and reads along `out`."""
    if (matmul := matmul or dtype_name(weight.dtype)) == "fp8":
        raise Unsupported("These functions take no matmul=fp8. Use from_hf, or torch.ops.gpt2block.")
    if matmul == "int4":
        codes, zeros, scales = int4.quantise(weight.T)
        codes = F.pad(codes, (0, len(weight) % 2))
        return Layer(codes[:, ::2] | codes[:, 1::2] << 4, dense(bias), matmul, scale=scales, zeros=zeros)
    weight = rounded(weight, matmul)
    return Layer(dense(weight if matmul == "fp32" else weight.T), dense(bias), matmul)


def rounded(weight: Tensor, matmul: str) -> Tensor:
    """The nearest values of the operand type. For TF32 this is `primitives.as_operand` on the host."""
    if matmul != "tf32":
        return weight.to(torch_dtype(matmul))
    weight = weight.float()
    nearest = (weight.view(torch.int32) + 0x1000) & -0x2000
    return torch.where(weight.isnan(), weight, nearest.view(torch.float32))
