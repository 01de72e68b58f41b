"""The Triton kernels between the library calls of `libs`, where PyTorch would need several launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.native.library import contiguous
from gpt2block.native.triton_launch import launch

CONVERT_BLOCK = 2048


def normalise(
    x: Tensor,
    norm: tuple[Tensor, ...],
    eps: float,
    normed: Tensor,
    next_bias: Tensor | None = None,
    biased: Tensor | None = None,
) -> None:
    """Writes the LayerNorm of `x` to `normed`, and `x + next_bias` to `biased` if given."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    inputs = contiguous(x, *norm, next_bias)
    launch(
        norm_and_bias, (rows,), x.device, *inputs, normed, biased, eps, width, block, num_warps=max(2, block // 1024)
    )


@triton.jit
def norm_and_bias(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    next_bias: tl.tensor,
    normed: tl.tensor,
    biased: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    # Every load comes before the sums, so that their latencies overlap.
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    gain, shift = tl.load(weight + columns, inside), tl.load(bias + columns, inside)
    if biased is not None:
        residual = row + tl.load(next_bias + columns, inside)
    centred = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(normed + offsets, unit * gain + shift, inside)
    if biased is not None:
        tl.store(biased + offsets, residual, inside)


def converted(first: Tensor, second: Tensor, third: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Three tensors of one type as `dtype`. They are copied, in one launch, only if that is another."""
    if first.dtype == dtype:
        return first, second, third
    sources = [tensor.contiguous() for tensor in (first, second, third)]
    targets = [torch.empty_like(tensor, dtype=dtype) for tensor in sources]
    counts = [tensor.numel() for tensor in sources]
    programs = sum(triton.cdiv(count, CONVERT_BLOCK) for count in counts)
    launch(convert, (programs,), first.device, tuple(sources), tuple(targets), tuple(counts), CONVERT_BLOCK)
    return tuple(targets)


@triton.jit
def convert(sources: tl.tuple, targets: tl.tuple, counts: tl.tuple, BLOCK: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    for i in tl.static_range(3):
        if (first >= 0) & (first < counts[i]):
            at = first + tl.arange(0, BLOCK)
            tl.store(targets[i] + at, tl.load(sources[i] + at, at < counts[i]), at < counts[i])
        first -= tl.cdiv(counts[i], BLOCK) * BLOCK
