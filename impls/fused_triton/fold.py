"""Folds a LayerNorm into the linear layer after it.

    layernorm(x) @ W + b  =  rstd * (x @ W' - mean * column_sums(W')) + b'      W' = gain * W,  b' = shift @ W + b

The product then reads `x` itself, and only two numbers per row are left to apply, after it.
"""

from dataclasses import replace

from torch import Tensor

from gpt2block.contract import Spec
from gpt2block.impls.triton.layer import Layer, pack, rounded


def fold(norm: tuple[Tensor, ...], weight: Tensor, bias: Tensor, spec: Spec) -> Layer:
    gain, shift = norm
    scaled = rounded(gain.float()[:, None] * weight.float(), spec.matmul)
    # The sums are of the weights as rounded: only then does `mean * column_sums` cancel what the mean adds to the
    # product. Both vectors are taken in float64, out of reach of a process's TF32 setting.
    column_sums = scaled.double().sum(0).float()
    shifted = (shift.double() @ weight.double() + bias.double()).float()
    return replace(pack(scaled, shifted, spec.matmul), column_sums=column_sums, eps=spec.eps)
