"""Four-bit weights: a weight is `(code - zero) * scale`, rounded to the storage type.

Each output has a scale and a zero point for every group of 128 inputs, of which the last may be short. They map the
group's range, widened to include 0, onto the codes 0 to 15. `csrc/int4/pack.cuh` does the same arithmetic, bit for bit.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.errors import Unsupported

GROUP_SIZE = 128
LARGEST_CODE = 15


class Quantised(NamedTuple):
    codes: Tensor  # uint8 (out, in)
    zeros: Tensor  # uint8 (out, groups)
    scales: Tensor  # (out, groups), in the storage type


def groups_in(inputs: int) -> int:
    return (inputs + GROUP_SIZE - 1) // GROUP_SIZE


def quantise(weight: Tensor) -> Quantised:
    """`weight` is `(out, in)`. A constant group gets its own size as the scale, which makes it exact."""
    inputs = weight.shape[1]
    filled = F.pad(weight.float()[None], (0, -inputs % GROUP_SIZE), mode="replicate")[0]
    groups = filled.unflatten(1, (-1, GROUP_SIZE))
    least, most = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    low, high = least.clamp_max(0), most.clamp_min(0)
    scales = torch.where(least == most, high - low, (high - low) * (1 / LARGEST_CODE)).to(weight.dtype)
    step = scales.float().where(scales > 0, 1)
    zeros = (-low / step).round().clamp(0, LARGEST_CODE)
    codes = ((groups / step).round() + zeros).clamp(0, LARGEST_CODE).to(torch.uint8)
    return Quantised(
        codes.flatten(1)[:, :inputs].contiguous(),
        zeros[..., 0].to(torch.uint8).contiguous(),
        scales[..., 0].contiguous(),
    )


def rounded_weight(weight: Tensor) -> Tensor:
    """Quantised and dequantised again."""
    codes, *by_group = quantise(weight)
    zeros, scales = (each.float().repeat_interleave(GROUP_SIZE, 1)[:, : codes.shape[1]] for each in by_group)
    return ((codes - zeros) * scales).to(weight.dtype)


def require_finite(name: str, weight: Tensor) -> None:
    """Synchronises."""
    if not weight.isfinite().all():
        raise Unsupported(
            f"{name} has values that are not finite, which int4 cannot hold. Check the checkpoint and its type."
        )
