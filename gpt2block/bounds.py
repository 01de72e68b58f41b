"""Attention over padded rows or a cache, on top of any attention kernel that takes `start` and `length`."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpt2block.cache import append
from gpt2block.contract import Bounds, Spec


def check(bounds: Bounds, x: Tensor, spec: Spec) -> None:
    """Shapes, types and devices. The values are on the device, so the kernels have to cope with any."""
    kv, batch = bounds.kv, len(x)
    if (kv is None) != (bounds.past is None):
        raise ValueError("kv= and past= go together: the cache, and how many of its positions each row has filled.")
    for name, counts in (("past", bounds.past), ("start", bounds.start), ("length", bounds.length)):
        check_counts(name, counts, x)
    if kv is None:
        return
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise ValueError(f"kv= takes a pair of tensors, and got {described(kv)}. Pass kv=(k, v).")
    k, v = kv
    capacity = k.shape[2] if isinstance(k, Tensor) and k.dim() == 4 else None
    shape = (batch, spec.heads, capacity, spec.head_dim)
    if not (is_like(k, shape, x.dtype, x.device) and is_like(v, shape, x.dtype, x.device)):
        raise ValueError(
            f"kv= takes two ({batch}, {spec.heads}, capacity, {spec.head_dim}) {x.dtype} tensors of one capacity on "
            f"{x.device}, and got {described(k)} and {described(v)}."
        )


def check_counts(name: str, counts: Tensor | None, x: Tensor) -> None:
    batch = x.shape[0]
    if counts is not None and not is_like(counts, (batch,), torch.int32, x.device):
        raise ValueError(
            f"{name}= takes a ({batch},) torch.int32 tensor on {x.device}, and got {described(counts)}. "
            f"Make one with torch.full(({batch},), n, dtype=torch.int32, device='{x.device}')."
        )


def is_like(tensor: object, shape: tuple[int | None, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape == shape and tensor.dtype is dtype and tensor.device == device


def described(thing: object) -> str:
    if isinstance(thing, Tensor):
        return f"{tuple(thing.shape)} {thing.dtype} on {thing.device}"
    return f"a value of type {type(thing).__name__}"


def attend(
    kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, bounds: Bounds
) -> Tensor:
    """`kernel` within `bounds`. `k` and `v` are those of the new tokens, which join the cache if there is one."""
    kv, past, start, length = bounds
    if kv is None or past is None:
        return kernel(q, k, v, causal, scale, start=start, length=length)
    filled, overflows = append(k, v, kv, past)
    if (seq := q.shape[1]) == kv[0].shape[2]:  # only a row with no past has room, so the new keys are all there are
        return spoil(kernel(q, k, v, causal, scale, start=start, length=length), overflows)
    k, v = kv[0].transpose(1, 2), kv[1].transpose(1, 2)
    end = filled if length is None else torch.minimum(length, filled)
    if length is None or not causal or seq == 1:
        out = kernel(q, k, v, causal, scale, start=start, length=end)
    else:
        # A kernel puts the last query at the last valid key, and padding on the right lies past it. Such queries see
        # every valid key, and the others see no padding anyway.
        is_padding = past[:, None] + torch.arange(seq, device=past.device) >= end[:, None]
        out = torch.where(
            is_padding[:, :, None, None],
            kernel(q, k, v, False, scale, start=start, length=end),
            kernel(q, k, v, True, scale, start=start, length=filled),
        )
    return spoil(out, overflows)


def spoil(out: Tensor, overflows: Tensor) -> Tensor:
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
