"""One new token against a cache on cuDNN's attention, with each row's `past` read on the device.

PyTorch hands cuDNN no lengths, but it does hand it a mask. A mask cannot hide a NaN, though, and a cache's unfilled
positions may hold anything. So two small Triton kernels surround the library's:

    before: append the token, write the mask, and move a head's unfilled positions aside unless they are all zero
    after:  put those back, and write NaN for a row that had no room

A full or zeroed cache is only read. The time follows the capacity, however little of it is filled.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.core.append_kernel import offsets
from gpt2block.core.dense_cache import DenseCache
from gpt2block.impls._pytorch import attention_backends
from gpt2block.native.triton_launch import launch

TOKENS = 64  # that a program moves at a time
HIDDEN = -torch.inf


class Stash(NamedTuple):
    kv: Tensor  # (2, batch, heads, capacity, head_dim)
    used: Tensor  # (batch, heads): whether that head's unfilled positions are in it


def decode(q: Tensor, k: Tensor, v: Tensor, scale: float, cache: DenseCache) -> Tensor:
    """All are `(batch, 1, heads, head_dim)`. Keys and values have the same strides, in the cache too."""
    mask, stash = open_cache(k, v, cache)
    with attention_backends(q.device):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2), cache.k, cache.v, mask, scale=scale, enable_gqa=q.shape[2] != k.shape[2]
        )
    close_cache(out, cache, stash)
    return out.transpose(1, 2)


def open_cache(k: Tensor, v: Tensor, cache: DenseCache) -> tuple[Tensor, Stash]:
    batch, heads, capacity, _ = cache.k.shape
    mask = k.new_empty(batch, 1, 1, capacity)
    stash = Stash(k.new_empty(2, *cache.k.shape), cache.past.new_empty(batch, heads))
    launch_per_head(append_and_mask, cache, stash, k, v, k.transpose(1, 2).stride(), mask, HIDDEN=HIDDEN)
    return mask, stash


def close_cache(out: Tensor, cache: DenseCache, stash: Stash) -> None:
    launch_per_head(restore_cache, cache, stash, out, out.stride(), GROUP=out.shape[1] // cache.k.shape[1])


def launch_per_head(kernel: object, cache: DenseCache, stash: Stash, *arguments: object, **constants: float) -> None:
    batch, heads, capacity, head_dim = cache.k.shape
    launch(
        kernel,
        (batch, heads),
        cache.k.device,
        *arguments,
        k_cache=cache.k,
        v_cache=cache.v,
        strides=cache.k.stride(),
        k_stash=stash.kv[0],
        v_stash=stash.kv[1],
        stash_strides=stash.kv[0].stride(),
        stashed=stash.used,
        past=cache.past.contiguous(),
        capacity=capacity,
        HEAD_DIM=head_dim,
        BLOCK_D=triton.next_power_of_2(head_dim),
        TOKENS=TOKENS,
        **constants,
    )


@triton.jit(do_not_specialize=["capacity"])
def append_and_mask(
    k: tl.tensor,
    v: tl.tensor,
    new_strides: tl.tuple,
    mask: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    strides: tl.tuple,
    k_stash: tl.tensor,
    v_stash: tl.tensor,
    stash_strides: tl.tuple,
    stashed: tl.tensor,
    past: tl.tensor,
    capacity: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TOKENS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    features = tl.arange(0, BLOCK_D)
    new = offsets(new_strides, row, head, row * 0, features)
    key, value = tl.load(k + new, features < HEAD_DIM), tl.load(v + new, features < HEAD_DIM)
    position = tl.load(past + row)
    fits = (position >= 0) & (position < capacity)
    slot = offsets(strides, row, head, position, features)
    tl.store(k_cache + slot, key, fits & (features < HEAD_DIM))
    tl.store(v_cache + slot, value, fits & (features < HEAD_DIM))

    filled = tl.where(fits, position + 1, capacity)
    for first in range(head * TOKENS, capacity, heads * TOKENS):  # a row's heads share the work on its mask
        keys = first + tl.arange(0, TOKENS)
        tl.store(mask + row.to(tl.int64) * capacity + keys, tl.where(keys < filled, 0.0, HIDDEN), keys < capacity)

    dirty = row * 0
    for first in range(filled, capacity, TOKENS):
        at, inside = tile(strides, first, capacity, HEAD_DIM, BLOCK_D, TOKENS)
        zero = (tl.load(k_cache + at, inside, 0.0) == 0) & (tl.load(v_cache + at, inside, 0.0) == 0)
        dirty |= tl.max(tl.where(zero, 0, 1))
    tl.store(stashed + row * heads + head, dirty)
    if dirty:
        copy(k_cache, v_cache, strides, k_stash, v_stash, stash_strides, filled, capacity, HEAD_DIM, BLOCK_D, TOKENS)
        tl.debug_barrier()  # one thread may clear what another has copied
        for first in range(filled, capacity, TOKENS):
            at, inside = tile(strides, first, capacity, HEAD_DIM, BLOCK_D, TOKENS)
            tl.store(k_cache + at, 0.0, inside)
            tl.store(v_cache + at, 0.0, inside)


@triton.jit(do_not_specialize=["capacity"])
def restore_cache(
    out: tl.tensor,
    out_strides: tl.tuple,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    strides: tl.tuple,
    k_stash: tl.tensor,
    v_stash: tl.tensor,
    stash_strides: tl.tuple,
    stashed: tl.tensor,
    past: tl.tensor,
    capacity: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    position, dirty = tl.load(past + row), tl.load(stashed + row * tl.num_programs(1) + head)
    features = tl.arange(0, BLOCK_D)
    overflows = (position < 0) | (position >= capacity)
    for member in tl.static_range(GROUP):
        result = out + offsets(out_strides, row, head * GROUP + member, row * 0, features)
        tl.store(result, float("nan"), overflows & (features < HEAD_DIM))
    if dirty:
        filled = position + 1
        copy(k_stash, v_stash, stash_strides, k_cache, v_cache, strides, filled, capacity, HEAD_DIM, BLOCK_D, TOKENS)


@triton.jit
def copy(
    k_from: tl.tensor,
    v_from: tl.tensor,
    from_strides: tl.tuple,
    k_to: tl.tensor,
    v_to: tl.tensor,
    to_strides: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    for first in range(start, end, TOKENS):
        source, inside = tile(from_strides, first, end, HEAD_DIM, BLOCK_D, TOKENS)
        target, _ = tile(to_strides, first, end, HEAD_DIM, BLOCK_D, TOKENS)
        keys, values = tl.load(k_from + source, inside), tl.load(v_from + source, inside)
        tl.store(k_to + target, keys, inside)
        tl.store(v_to + target, values, inside)


@triton.jit
def tile(
    strides: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's head at the positions from `first` on, and which of them lie before `end`."""
    tokens, features = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside = (tokens < end) & (features < HEAD_DIM)
    return offsets(strides, tl.program_id(0), tl.program_id(1), tokens, features), inside
