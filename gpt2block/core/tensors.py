"""Checks the shapes, types and devices of a caller's tensors. Their values are on the device, so kernels take any."""

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError


def is_like(tensor: object, shape: tuple[int | None, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape == shape and tensor.dtype is dtype and tensor.device == device


def described(thing: object) -> str:
    if isinstance(thing, Tensor):
        return f"{tuple(thing.shape)} {thing.dtype} on {thing.device}"
    return f"a value of type {type(thing).__name__}"


def check_counts(name: str, counts: Tensor | None, x: Tensor) -> None:
    batch = x.shape[0]
    if counts is not None and not is_like(counts, (batch,), torch.int32, x.device):
        raise UsageError(
            f"{name}= takes a ({batch},) torch.int32 tensor on {x.device}, and got {described(counts)}. "
            f"Make one with torch.full(({batch},), n, dtype=torch.int32, device='{x.device}')."
        )
