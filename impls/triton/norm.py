"""LayerNorm: a program holds whole rows in registers, so each row is read once and written once.

The tile is `block_m` rows by the width rounded up to a power of two. The variance is taken about the mean, in a second
pass over the registers, so a large mean costs no accuracy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpt2block.impls.triton import tiles
from gpt2block.impls.triton.launch import card_of, dense, launch
from gpt2block.impls.triton.primitives import await_previous_kernel, tile_offsets


def normalise(x: Tensor, gain: Tensor, shift: Tensor, eps: float, **tunables: Any) -> Tensor:
    rows, width = x.shape
    card, out = card_of(x.device), x.new_empty(x.shape)
    tile = tiles.for_layernorm(card, width)._replace(**tunables)
    launch(
        layernorm,
        (triton.cdiv(rows, tile.block_m),),
        x.device,
        *(dense(x), dense(gain), dense(shift), out, rows, width, eps),
        BLOCK_M=tile.block_m,
        BLOCK_N=triton.next_power_of_2(width),
        OVERLAP=card.has_dependent_launch,
        launch_pdl=card.has_dependent_launch,
        num_warps=tile.num_warps,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def layernorm(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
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
    gains = tl.load(gain + columns, columns < width)
    shifts = tl.load(shift + columns, columns < width)

    centred = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    variance = tl.sum(centred * centred, 1, keep_dims=True) / width
    tl.store(out + offsets, centred * tl.rsqrt(variance + eps) * gains + shifts, inside)
