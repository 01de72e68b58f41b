"""LayerNorm: a program holds whole rows in registers, so each row is read once and written once.

The tile is `block_m` rows by the width rounded up to a power of two. The variance is taken about the mean, in a second
pass over the registers, so a large mean costs no accuracy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpt2block.impls.triton.primitives import await_previous_kernel, tile_offsets
from gpt2block.impls.triton.tiles import for_layernorm
from gpt2block.native.library import dense
from gpt2block.native.triton_launch import card_of, launch


def normalise(x: Tensor, weight: Tensor, bias: Tensor, eps: float, **tunables: Any) -> Tensor:
    out = x.new_empty(x.shape)
    launch_by_rows(layernorm, x, (dense(weight), dense(bias), out), eps, tunables)
    return out


def launch_by_rows(
    kernel: Any, x: Tensor, others: tuple[Tensor | None, ...], eps: float, tunables: dict[str, Any], **constants: Any
) -> None:
    rows, width = x.shape
    card = card_of(x.device)
    tile = for_layernorm(card, width)._replace(**tunables)
    launch(
        kernel,
        (triton.cdiv(rows, tile.block_m),),
        x.device,
        *(dense(x), *others, rows, width, eps),
        BLOCK_M=tile.block_m,
        BLOCK_N=triton.next_power_of_2(width),
        OVERLAP=card.has_dependent_launch,
        launch_pdl=card.has_dependent_launch,
        num_warps=tile.num_warps,
        **constants,
    )


@triton.jit(do_not_specialize=["rows"])
def layernorm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    offsets, inside = tile_offsets(tl.program_id(0) * BLOCK_M, 0, rows, width, BLOCK_M, BLOCK_N)
    columns = tl.arange(0, BLOCK_N)[None, :]
    await_previous_kernel(OVERLAP)
    # All three loads come first, so that their latencies overlap.
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    gamma = tl.load(weight + columns, columns < width)
    beta = tl.load(bias + columns, columns < width)
    mean, rstd = moments(values, inside, width, eps)
    tl.store(out + offsets, (values - mean) * rstd * gamma + beta, inside)


@triton.jit
def moments(values: tl.tensor, inside: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tuple:
    """Each row's mean and reciprocal standard deviation, as columns. `values` is zero where it is not `inside`."""
    mean = tl.sum(values, 1, keep_dims=True) / width
    centred = tl.where(inside, values - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + eps)
