"""`x @ weight + bias`, with an optional LayerNorm before it and a GELU or a residual after it.

A program owns a `block_m x block_n` tile of the output and walks K in steps of `block_k`, while Triton
keeps `num_stages` steps of loads in flight. tiles.py has the shapes.

- Triton's tensors have power-of-two sides, but 96, 144 or 192 columns often fill a card better. Such a tile is two
  accumulators side by side, `left_acc` and `right_acc`, which share each load of `x`.
- A persistent launch has one program per SM, which takes tile after tile and loads the start of the next while it
  finishes the last. Otherwise there is a program per tile, and the outer loop runs once.
- A folded LayerNorm (impls/fused_triton/fold.py) is applied to the finished tile. fp32 rows pass through registers
  anyway, so they are normalised there, before they are rounded to an operand.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.core.int4 import GROUP_SIZE
from gpt2block.impls.triton.epilogue import finish, load_factors, load_statistics, load_terms
from gpt2block.impls.triton.layer import Layer
from gpt2block.impls.triton.primitives import as_operand, await_previous_kernel, load_tile, multiply_add, store_tile
from gpt2block.impls.triton.tiles import accumulator_widths, for_gemm
from gpt2block.native.library import dense, has_vector_strides
from gpt2block.native.triton_launch import card_of, describe, launch

INT4_GROUP = tl.constexpr(GROUP_SIZE)
GROUP = tl.constexpr(8)  # tiles that run at the same time come from this many rows of tiles, and share loads in L2


def linear(
    x: Tensor,
    layer: Layer,
    residual: Tensor | None = None,
    gelu: bool = False,
    statistics: Tensor | None = None,
    into: Tensor | None = None,
    x_scales: Tensor | None = None,
    out_scale: Tensor | None = None,
    **tunables: Any,
) -> Tensor:
    """`statistics` has each row's mean and reciprocal standard deviation, for a layer with a LayerNorm folded in.

    FP8 codes in `x` have one of `x_scales` for each row, or one in all. With `out_scale`, the result is codes too.
    """
    rows, inputs = x.shape
    outputs = len(layer.bias)
    card = card_of(x.device)
    x = dense(x)
    # A GELU's result feeds only the next GEMM, so it is stored as an operand.
    dtype = layer.weight.dtype if gelu else (x if residual is None else residual).dtype
    if layer.matmul in ("fp8", "int4") and out_scale is None:
        dtype = layer.bias.dtype
    out = x.new_empty(rows, outputs, dtype=dtype) if into is None else into
    precision = layer.matmul if layer.matmul != "fp16" or torch.float32 not in (x.dtype, dtype) else "mixed"
    tile = for_gemm(card, precision, rows, inputs, outputs, residual is not None)._replace(**tunables)
    m, k = tile.block_m, tile.block_k
    left, right = accumulator_widths(tile.block_n)
    tma = tile.tma and layer.zeros is None and all(map(has_vector_strides, (x, layer.weight, out)))

    def weight_and_out(n: int) -> tuple[Any, Any]:
        if n and layer.zeros is not None:
            return (layer.weight, layer.weight.shape[1], layer.zeros, layer.scale), out
        weight_tile = (k, n) if layer.matmul == "fp32" else (n, k)
        return (describe(layer.weight, weight_tile, tma), describe(out, (m, n), tma)) if n else (None, None)

    count = triton.cdiv(rows, m) * triton.cdiv(outputs, tile.block_n)
    launch(
        gemm,
        (min(count, card.sms) if tile.persistent else count,),
        x.device,
        *(describe(x, (m, k), tma), *weight_and_out(left), *weight_and_out(right)),
        *(layer.bias, layer.column_sums, statistics, None if residual is None else dense(residual)),
        *(x_scales, None if x_scales is None else layer.scale, out_scale),
        *(rows, outputs, inputs),
        SCALE_STRIDE=int(x_scales is not None and len(x_scales) == rows),
        BLOCK_M=m,
        LEFT=left,
        RIGHT=right,
        BLOCK_K=k,
        MATMUL=layer.matmul,
        GELU=("approximate" if card.arch and layer.matmul != "fp32" else "exact") if gelu else None,
        TMA=tma,
        PERSISTENT=bool(tile.persistent),
        # With wgmma and TMA there are registers to spare, so the epilogue's loads can go first and arrive during the
        # main loop. A persistent program would hold a copy of them for each stage of its pipeline.
        EARLY=tma and card.arch < 100 and not tile.persistent,
        OVERLAP=card.has_dependent_launch,
        launch_pdl=card.has_dependent_launch,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def gemm(
    x: tl.tensor,
    left_weight: tl.tensor,
    left_out: tl.tensor,
    right_weight: tl.tensor,
    right_out: tl.tensor,
    bias: tl.tensor,
    column_sums: tl.tensor,
    statistics: tl.tensor,
    residual: tl.tensor,
    x_scales: tl.tensor,
    weight_scale: tl.tensor,
    out_scale: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    SCALE_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MATMUL: tl.constexpr,
    GELU: tl.constexpr,
    TMA: tl.constexpr,
    PERSISTENT: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTHS: tl.constexpr = (LEFT, RIGHT) if RIGHT else (LEFT,)
    down, across = tl.cdiv(rows, BLOCK_M), tl.cdiv(outputs, LEFT + RIGHT)
    waves = tl.cdiv(down * across - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1
    # A loop that might not run gets a second path: Triton copies the epilogue, and ptxas serialises the MMAs.
    k_steps = tl.maximum(tl.cdiv(inputs, BLOCK_K), 1)
    tl.assume(k_steps > 0)
    await_previous_kernel(OVERLAP)

    for wave in tl.range(waves, flatten=PERSISTENT):
        tile = wave * tl.num_programs(0) + tl.program_id(0)
        i, j = tl.swizzle2d(tile // across, tile % across, down, across, GROUP)
        row, column = i * BLOCK_M, j * (LEFT + RIGHT)

        if EARLY:
            terms = load_terms(bias, column_sums, statistics, residual, row, column, rows, outputs, BLOCK_M, WIDTHS)
        if statistics is not None and column_sums is None:
            mean, rstd = load_statistics(statistics, row, rows, BLOCK_M)
        left_acc = tl.zeros((BLOCK_M, LEFT), tl.float32)
        if RIGHT:
            right_acc = tl.zeros((BLOCK_M, RIGHT), tl.float32)

        for step in range(k_steps):
            k = step * BLOCK_K
            a = load_tile(x, row, k, rows, inputs, BLOCK_M, BLOCK_K, TMA)
            if statistics is not None and column_sums is None:
                a = (a - mean) * rstd
            a = as_operand(a, MATMUL)
            b = load_weight(left_weight, k, column, inputs, outputs, BLOCK_K, LEFT, MATMUL, TMA)
            left_acc = multiply_add(a, b, left_acc, MATMUL)
            if RIGHT:
                b = load_weight(right_weight, k, column + LEFT, inputs, outputs, BLOCK_K, RIGHT, MATMUL, TMA)
                right_acc = multiply_add(a, b, right_acc, MATMUL)

        if not EARLY:
            terms = load_terms(bias, column_sums, statistics, residual, row, column, rows, outputs, BLOCK_M, WIDTHS)
        factors: tl.tuple = ()
        if x_scales is not None:
            factors = load_factors(x_scales, weight_scale, out_scale, row, rows, BLOCK_M, SCALE_STRIDE)
        store_tile(left_out, row, column, rows, outputs, finish(left_acc, terms[0], factors, GELU), TMA)
        if RIGHT:
            store_tile(right_out, row, column + LEFT, rows, outputs, finish(right_acc, terms[1], factors, GELU), TMA)


@triton.jit
def load_weight(
    weight: tl.tensor,
    k: tl.tensor,
    column: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    BLOCK_K: tl.constexpr,
    WIDTH: tl.constexpr,
    MATMUL: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A `BLOCK_K x WIDTH` tile, from any layout that `layer.pack` leaves."""
    if MATMUL == "int4":
        tile = load_int4(weight, k, column, inputs, outputs, BLOCK_K, WIDTH).T
    elif MATMUL == "fp32":
        tile = load_tile(weight, k, column, inputs, outputs, BLOCK_K, WIDTH, TMA)
    else:
        tile = load_tile(weight, column, k, outputs, inputs, WIDTH, BLOCK_K, TMA).T
    return tile


@triton.jit
def load_int4(
    weight: tl.tuple,
    k: tl.tensor,
    column: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    BLOCK_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A `WIDTH x BLOCK_K` tile within one group, dequantised in registers."""
    # Loads are pipelined only if Triton sees their alignment: in an argument, and in a multiple of a constant.
    codes, row_bytes, zeros, scales = weight
    pairs = load_tile(codes, column, k // BLOCK_K * (BLOCK_K // 2), outputs, row_bytes, WIDTH, BLOCK_K // 2, False)
    columns = column + tl.arange(0, WIDTH)[:, None]
    group = columns * tl.cdiv(inputs, INT4_GROUP) + k // INT4_GROUP
    zero, scale = tl.load(zeros + group, columns < outputs, 0), tl.load(scales + group, columns < outputs, 0.0)
    steps = tl.interleave(biased(pairs & 15), biased(pairs >> 4)) - biased(zero)
    return (steps * scale.to(tl.float32)).to(scale.dtype)


@triton.jit
def biased(code: tl.tensor) -> tl.tensor:
    """2²³ + code in fp32, without the slow conversion from an integer."""
    return (code.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
