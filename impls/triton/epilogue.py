"""What happens to a GEMM's tile between its main loop and its store, while it is still in the fp32 accumulator."""

import math

import triton
import triton.language as tl

from gpt2block.impls.triton.primitives import load_tile

# GPT-2's GELU is x/2 * (1 + tanh(u)), with u = x * (LINEAR + CUBIC * x^2).
LINEAR = tl.constexpr(math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def load_terms(
    bias: tl.tensor,
    column_sums: tl.tensor,
    statistics: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> tl.tuple:
    """For each accumulator of a tile, all that `finish` needs from memory.

    That is `(bias,)`, `(bias, residual)` or, for a folded LayerNorm, `(bias, column_sums, mean, rstd)`.
    """
    every: tl.tuple = ()
    for part in tl.static_range(len(WIDTHS)):
        across = column + tl.arange(0, WIDTHS[part])
        terms: tl.tuple = (tl.load(bias + across, across < columns, 0.0),)
        if column_sums is not None:
            terms += (tl.load(column_sums + across, across < columns, 0.0),)
            terms += load_statistics(statistics, row, rows, HEIGHT)
        elif residual is not None:
            terms += (load_tile(residual, row, column, rows, columns, HEIGHT, WIDTHS[part], False),)
        every += (terms,)
        column += WIDTHS[part]
    return every


@triton.jit
def load_statistics(statistics: tl.tensor, row: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """The mean and the reciprocal standard deviation of a tile's rows, as columns."""
    down = row + tl.arange(0, HEIGHT)[:, None]
    return tl.load(statistics + 2 * down, down < rows, 0.0), tl.load(statistics + 2 * down + 1, down < rows, 0.0)


@triton.jit
def load_factors(
    x_scales: tl.tensor,
    weight_scale: tl.tensor,
    out_scale: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """With FP8: what dequantises the accumulator, and what quantises the result if it is to be codes."""
    down = row + tl.arange(0, HEIGHT)[:, None]
    before = tl.load(x_scales + STRIDE * down, down < rows, 0.0) * tl.load(weight_scale)
    after = 1.0
    if out_scale is not None:
        after = 1 / tl.load(out_scale)
    return before, after


@triton.jit
def finish(acc: tl.tensor, terms: tl.tuple, factors: tl.tuple, GELU: tl.constexpr) -> tl.tensor:
    if len(factors):
        acc *= factors[0]
    if len(terms) == 4:
        _, column_sums, mean, rstd = terms
        acc = rstd * (acc - mean * column_sums[None, :])
    elif len(terms) == 2:
        acc += terms[1]
    acc += terms[0][None, :]
    if GELU is not None:
        acc = gelu(acc, GELU)
    if len(factors):
        acc *= factors[1]
    return acc


@triton.jit
def gelu(x: tl.tensor, ACCURACY: tl.constexpr) -> tl.tensor:
    u = x * (LINEAR + CUBIC * (x * x))
    if ACCURACY == "approximate":  # one instruction, good to 2^-11: as fine as a 16-bit or TF32 operand
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, is_pure=True, pack=1)
        half = 0.5 * x
        y = half * tanh + half
    else:  # as a sigmoid, which tends to 0 or 1 where a tanh built from exponentials would give inf / inf
        y = x / (1 + tl.exp(-2 * u))
    return y
