"""A cache's `append` in one launch, where PyTorch needs over a dozen. A program copies some tokens of one head."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = 16  # of a program
CHECKED = tl.constexpr(128)  # entries of a page table at a time


def launch_on_gpu(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    kernel[grid](*args, **keywords)


def append(
    k: Tensor,
    v: Tensor,
    kv: tuple[Tensor, Tensor],
    past: Tensor,
    launch: Callable[..., None],
    pages: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With `pages`, `kv` has pages where it would have rows."""
    batch, seq, heads, head_dim = k.shape
    filled, overflows = past.new_empty(batch), past.new_empty(batch, dtype=torch.bool)
    views = k.transpose(1, 2), v.transpose(1, 2), *kv
    launch(
        append_to_cache,
        (batch * heads, triton.cdiv(seq, TOKENS)),
        k.device,
        *views,
        *(view.stride() for view in views),
        past=past.contiguous(),
        filled=filled,
        overflows=overflows,
        heads=heads,
        seq=seq,
        capacity=kv[0].shape[2] * (1 if pages is None else pages.shape[1]),
        pages=pages,
        pages_strides=None if pages is None else pages.stride(),
        page_count=len(kv[0]),
        PAGE_SIZE=0 if pages is None else kv[0].shape[2],
        HEAD_DIM=head_dim,
        BLOCK_D=triton.next_power_of_2(head_dim),
        TOKENS=TOKENS,
    )
    return filled, overflows


@triton.jit(do_not_specialize=["heads", "seq", "capacity", "page_count"])
def append_to_cache(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    past: tl.tensor,
    filled: tl.tensor,
    overflows: tl.tensor,
    heads: tl.tensor,
    seq: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    pages_strides: tl.tuple,
    page_count: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    first = tl.load(past + row)
    overflow = (first < 0) | (first > capacity - seq)
    if pages is not None:
        pages += row.to(tl.int64) * pages_strides[0]
        end = tl.where(overflow, 0, tl.cdiv(first + seq, PAGE_SIZE))
        for top in range(tl.where(overflow, 0, first // PAGE_SIZE), end, CHECKED):
            entries = top + tl.arange(0, CHECKED)
            numbers = tl.load(pages + entries * pages_strides[1], entries < end, 0)
            overflow |= tl.max(((numbers < 0) | (numbers >= page_count)).to(tl.int32)) > 0
    if (head == 0) & (tl.program_id(1) == 0):
        tl.store(filled + row, tl.where(overflow, 0, first + seq))
        tl.store(overflows + row, overflow)

    tokens, features = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside = (tokens < tl.where(overflow, 0, seq)) & (features < HEAD_DIM)
    keys = tl.load(k + offsets(k_strides, row, head, tokens, features), inside)
    values = tl.load(v + offsets(v_strides, row, head, tokens, features), inside)
    place, slots = row, first + tokens
    if pages is not None:
        place = tl.load(pages + slots // PAGE_SIZE * pages_strides[1], tokens < tl.where(overflow, 0, seq), 0)
        slots %= PAGE_SIZE
    tl.store(k_cache + offsets(k_cache_strides, place, head, slots, features), keys, inside)
    tl.store(v_cache + offsets(v_cache_strides, place, head, slots, features), values, inside)


@triton.jit
def offsets(strides: tl.tuple, row: tl.tensor, head: tl.tensor, tokens: tl.tensor, features: tl.tensor) -> tl.tensor:
    corner = row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return corner + tokens.to(tl.int64) * strides[2] + features.to(tl.int64) * strides[3]
