"""Triton's kernels for `impls/_fp8.py`. The GEMM and attention are the 16-bit ones, with other operands."""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpt2block.core import fp8
from gpt2block.core.impl import StageFunction
from gpt2block.impls._fp8 import Codes, empty_codes
from gpt2block.impls.triton.epilogue import gelu
from gpt2block.impls.triton.flash import attend
from gpt2block.impls.triton.gemm import linear
from gpt2block.impls.triton.layer import Layer
from gpt2block.impls.triton.norm import launch_by_rows, moments
from gpt2block.impls.triton.primitives import await_previous_kernel, tile_offsets
from gpt2block.native.library import dense
from gpt2block.native.triton_launch import card_of

TOP_CODES, CANDIDATES = tl.constexpr(fp8.TOP_CODES), tl.constexpr(len(fp8.TOP_CODES))
SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)
DROPPED_BITS = tl.constexpr(2**20 - 1)  # of fp32's mantissa


class TritonKernels:
    def pack(self, stage: str, weight: Tensor, bias: Tensor, /, **tunables: Any) -> Layer:
        scale = fp8.weight_scale(weight)
        return Layer(dense(fp8.codes(weight, scale).T), dense(bias), "fp8", scale=scale)

    def quantise(self, x: Tensor, gelu: bool = False, scale: Tensor | None = None) -> Codes:
        """With one `scale` for all rows, if that is given."""
        accuracy = "approximate" if card_of(x.device).arch else "exact"
        out = empty_codes(x) if scale is None else empty_codes(x)._replace(scales=scale)
        launch_by_rows(
            to_codes, x, (None, None, *out), 0, {}, GELU=accuracy if gelu else None, IS_GIVEN=scale is not None
        )
        return out

    def normalise(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, then: Layer, /, **tunables: Any) -> Codes:
        out = empty_codes(x)
        launch_by_rows(to_codes, x, (dense(weight), dense(bias), *out), eps, tunables, GELU=None, IS_GIVEN=False)
        return out

    def linear(self, stage: str, x: Codes, layer: Layer, residual: Tensor | None = None, /, **tunables: Any) -> Tensor:
        return linear(x.values, layer, residual, x_scales=x.scales, **tunables)

    def linear_gelu(self, x: Codes, layer: Layer, scale: Tensor, then: Layer, /, **tunables: Any) -> Codes:
        return Codes(linear(x.values, layer, gelu=True, x_scales=x.scales, out_scale=scale, **tunables), scale)

    def attention(self, scale: Tensor) -> StageFunction:
        return StageFunction(partial(attend, out_scale=scale), tunables=None, takes_lengths=True)


@triton.jit(do_not_specialize=["rows"])
def to_codes(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
    GELU: tl.constexpr,
    IS_GIVEN: tl.constexpr,
) -> None:
    """Quantises rows, after a LayerNorm if there is a `weight`. An infinity would saturate, so it is made NaN."""
    first = tl.program_id(0) * BLOCK_M
    offsets, inside = tile_offsets(first, 0, rows, width, BLOCK_M, BLOCK_N)
    await_previous_kernel(OVERLAP)
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if weight is not None:
        columns = tl.arange(0, BLOCK_N)[None, :]
        gamma, beta = tl.load(weight + columns, columns < width, 0.0), tl.load(bias + columns, columns < width, 0.0)
        mean, rstd = moments(values, inside, width, eps)
        values = (values - mean) * rstd * gamma + beta
    if GELU is not None:
        values = gelu(values, GELU)
    if IS_GIVEN:
        scale = tl.load(scales)
    else:
        scale = least_error_scales(tl.where(values == values, tl.abs(values), 0.0), min(BLOCK_N, 8))
        down = first + tl.arange(0, BLOCK_M)[:, None]
        tl.store(scales + down, scale, down < rows)
    tl.store(codes + offsets, values * (1 / scale) + 0 * values, inside)


@triton.jit
def least_error_scales(magnitudes: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """As in csrc/fp8/row_scale.cuh, where a lane has what is here a RUN of neighbouring features."""
    peaks = tl.max(tl.reshape(magnitudes, (magnitudes.shape[0], magnitudes.shape[1] // RUN, RUN)), 2)
    largest = tl.max(peaks, 1, keep_dims=True)
    shares = peaks / tl.maximum(largest, SMALLEST_SCALE)
    least, factor = tl.full(largest.shape, float("inf"), tl.float32), tl.full(largest.shape, 1.0, tl.float32)
    for i in tl.static_range(CANDIDATES):
        bits = ((shares * TOP_CODES[i]).to(tl.int32, bitcast=True) + DROPPED_BITS // 2) & ~DROPPED_BITS
        errors = bits.to(tl.float32, bitcast=True) * (1 / TOP_CODES[i]) - shares
        squares = tl.sum(errors * errors, 1, keep_dims=True)
        least, factor = tl.minimum(least, squares), tl.where(squares < least, 1 / TOP_CODES[i], factor)
    return tl.maximum(largest * factor, SMALLEST_SCALE)
