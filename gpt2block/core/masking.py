"""Attention over padded rows or a cache, on top of any kernel that takes `start` and `length`, and their checks."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.spec import AttentionMetadata


def attend(
    kernel: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    metadata: AttentionMetadata,
    gathers: bool = True,
) -> Tensor:
    """`k` and `v` are those of the new tokens, which join the cache if there is one. Unless it `gathers`, the
    kernel finds the cache by itself."""
    cache, start, length = metadata.cache, metadata.start, metadata.length
    if cache is None:
        return kernel(q, k, v, causal, scale, start=start, length=length)
    seq = q.shape[1]
    filled, overflows = cache.append(k, v)
    if gathers and seq == cache.capacity and not cache.scales:
        # Only a row with no past has room, so the new keys are all there are. FP8 would round them.
        return fill_nan(kernel(q, k, v, causal, scale, start=start, length=length), overflows)
    if gathers:
        k, v = cache.gather()
    end = filled if length is None else torch.minimum(length, filled)
    if length is None or not causal or seq == 1:
        out = kernel(q, k, v, causal, scale, start=start, length=end)
    else:
        # A kernel puts the last query at the last valid key, and padding on the right lies past it. Such queries see
        # every valid key, and the others see no padding anyway.
        is_padding = cache.past[:, None] + torch.arange(seq, device=q.device) >= end[:, None]
        out = torch.where(
            is_padding[:, :, None, None],
            kernel(q, k, v, False, scale, start=start, length=end),
            kernel(q, k, v, True, scale, start=start, length=filled),
        )
    return fill_nan(out, overflows)


def fill_nan(out: Tensor, overflows: Tensor) -> Tensor:
    """Writes NaN to the rows that found no room in the cache. In place, since a copy would cost a launch."""
    return out.masked_fill_(overflows.view(-1, *[1] * (out.dim() - 1)), torch.nan)


def valid_keys(keys: int, start: Tensor | None, length: Tensor | None, device: torch.device) -> Tensor:
    """A `(batch or 1, keys)` mask."""
    index = torch.arange(keys, device=device)[None]
    return (index >= (0 if start is None else start[:, None])) & (index < (keys if length is None else length[:, None]))


def visible_keys(valid: Tensor, seq: int, first: Tensor | int, causal: bool) -> Tensor:
    """A `(batch or 1, 1, seq, keys)` mask for queries that sit at the keys from `first` on."""
    if not causal:
        return valid[:, None, None].expand(-1, -1, seq, -1)
    keys, queries = (torch.arange(count, device=valid.device) for count in (valid.shape[1], seq))
    positions = queries[None] + (first[:, None] if isinstance(first, Tensor) else first)
    return (valid[:, None] & (keys <= positions[:, :, None]))[:, None]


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
