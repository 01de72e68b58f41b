"""Folds a LayerNorm into the linear layer after it.

    layernorm(x) @ W + b  =  rstd * (x @ W' - mean * column_sums(W')) + b'      W' = gamma * W,  b' = beta @ W + b

The GEMM then reads `x` itself, and only two numbers for each row are left to apply. A small kernel, with the tile
of LayerNorm's, finds them. The GEMM's main loop cannot: when an operand that wgmma reads from shared memory is also
read into registers, Triton 3.6 refills its buffer while the MMA is still running.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.impls.triton.layer import Layer, pack, rounded
from gpt2block.impls.triton.norm import launch_by_rows, moments
from gpt2block.impls.triton.primitives import await_previous_kernel, tile_offsets


def fold(norm: tuple[Tensor, ...], weight: Tensor, bias: Tensor, matmul: str) -> Layer:
    gamma, beta = norm
    scaled = rounded(gamma.float()[:, None] * weight.float(), matmul)
    # In float64, which is out of reach of a process's TF32 setting.
    layer = pack(scaled, (beta.double() @ weight.double() + bias.double()).float(), matmul)
    if weight.dtype == torch.float32:  # such rows are normalised as they are loaded, so no mean is left to cancel
        return layer
    # Only sums of the weights as rounded cancel what the mean adds to the accumulator.
    return replace(layer, column_sums=scaled.double().sum(0).float())


def statistics_of(x: Tensor, eps: float, tunables: dict[str, Any]) -> Tensor:
    """`(rows, 2)`: the mean and the reciprocal standard deviation."""
    out = x.new_empty(len(x), 2, dtype=torch.float32)
    launch_by_rows(row_statistics, x, (out,), eps, tunables)
    return out


@triton.jit(do_not_specialize=["rows"])
def row_statistics(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_M
    offsets, inside = tile_offsets(first, 0, rows, width, BLOCK_M, BLOCK_N)
    await_previous_kernel(OVERLAP)
    mean, rstd = moments(tl.load(x + offsets, inside, 0.0).to(tl.float32), inside, width, eps)
    down = first + tl.arange(0, BLOCK_M)[:, None]
    tl.store(out + 2 * down, mean, down < rows)
    tl.store(out + 2 * down + 1, rstd, down < rows)
