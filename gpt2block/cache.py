"""Writes new keys and values into a cache, without the host ever learning where."""

import functools

import torch
from torch import Tensor


def append(k: Tensor, v: Tensor, kv: tuple[Tensor, Tensor], past: Tensor) -> tuple[Tensor, Tensor]:
    """Puts `(batch, seq, heads, head_dim)` tokens behind each row's `past`. The capacity is at least `seq`.

    Gives each row's filled length, and whether it overflows. A row that does is left as it was, and its length is 0.
    """
    if torch.compiler.is_compiling() or not runs_triton(k.device):
        return append_with_pytorch(k, v, kv, past)
    from gpt2block import cache_kernel

    return cache_kernel.append(k, v, kv, past)


def append_with_pytorch(k: Tensor, v: Tensor, kv: tuple[Tensor, Tensor], past: Tensor) -> tuple[Tensor, Tensor]:
    batch, seq = k.shape[:2]
    overflows = (past < 0) | (past > kv[0].shape[2] - seq)
    slots = past.masked_fill(overflows, 0)[:, None] + torch.arange(seq, device=past.device)
    rows = torch.arange(batch, device=past.device)[:, None]
    for cache, new in zip(kv, (k, v), strict=True):  # an overflowing row gets its own first slots back
        cache[rows, :, slots] = torch.where(overflows[:, None, None, None], cache[rows, :, slots], new)
    return (past + seq).masked_fill(overflows, 0), overflows


@functools.cache
def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
