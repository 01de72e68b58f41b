"""FP8 (e4m3) operands: a value is `code * scale`, with one scale for a weight matrix, or for a row of activations.

FP8 is floating point, so a scale that is a power of two moves the range and changes no rounding. A loose bound then
serves as well as a measured maximum. A row's own scale makes its largest value exact, which matters behind a LayerNorm,
where a few features dwarf the rest.
"""

import torch
from torch import Tensor

CODE = torch.float8_e4m3fn
LARGEST_CODE = 448.0
TOP_CODES = (LARGEST_CODE, 416.0, 352.0, 240.0)  # of which the kernels pick one for a row's largest value
SMALLEST_SCALE = 2.0**-40  # a bias is divided by two scales, and must stay finite
EXPONENT, MANTISSA = 0x7F80_0000, 0x007F_FFFF  # of fp32


def scale_for(bound: Tensor) -> Tensor:
    """The least power of two at which no magnitude up to `bound` overflows, or NaN if that is not finite."""
    least = (bound.float() * (1 / LARGEST_CODE)).clamp_min(SMALLEST_SCALE)
    rounded_up = ((least.view(torch.int32) + MANTISSA) & EXPONENT).view(torch.float32)
    return rounded_up.where(least.isfinite(), torch.nan)


def weight_scale(weight: Tensor) -> Tensor:
    """With one element."""
    return scale_for(weight.abs().amax().view(1))


def row_scales(x: Tensor) -> Tensor:
    return (x.abs().amax(-1, keepdim=True).float() * (1 / LARGEST_CODE)).clamp_min(SMALLEST_SCALE)


def codes(values: Tensor, scale: Tensor) -> Tensor:
    return (values.float() / scale).to(CODE)


def saturated_codes(values: Tensor, scale: Tensor | float) -> Tensor:
    """For a cache, whose scale is the user's."""
    return (values.float() / scale).clamp_(-LARGEST_CODE, LARGEST_CODE).to(CODE)


def rounded_weight(weight: Tensor) -> Tensor:
    return rounded(weight, weight_scale(weight))


def rounded_rows(x: Tensor) -> Tensor:
    return rounded(x, row_scales(x))


def as_cached(values: Tensor, scale: float) -> Tensor:
    return (saturated_codes(values, scale).float() * scale).to(values.dtype)


def rounded(values: Tensor, scale: Tensor) -> Tensor:
    """Quantised and dequantised again, in the type of `values`."""
    return (codes(values, scale).float() * scale).to(values.dtype)
