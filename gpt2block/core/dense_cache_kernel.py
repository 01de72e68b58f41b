"""`DenseCache.append` in one launch, where PyTorch needs over a dozen. A program copies some tokens of one head."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = 16  # of a program


def launch_on_gpu(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    kernel[grid](*args, **keywords)


def append(
    k: Tensor, v: Tensor, kv: tuple[Tensor, Tensor], past: Tensor, launch: Callable[..., None]
) -> tuple[Tensor, Tensor]:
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
        capacity=kv[0].shape[2],
        HEAD_DIM=head_dim,
        BLOCK_D=triton.next_power_of_2(head_dim),
        TOKENS=TOKENS,
    )
    return filled, overflows


@triton.jit(do_not_specialize=["heads", "seq", "capacity"])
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
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    first = tl.load(past + row)
    overflow = (first < 0) | (first > capacity - seq)
    if (head == 0) & (tl.program_id(1) == 0):
        tl.store(filled + row, tl.where(overflow, 0, first + seq))
        tl.store(overflows + row, overflow)

    tokens, features = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside = (tokens < tl.where(overflow, 0, seq)) & (features < HEAD_DIM)
    keys = tl.load(k + offsets(k_strides, row, head, tokens, features), inside)
    values = tl.load(v + offsets(v_strides, row, head, tokens, features), inside)
    tl.store(k_cache + offsets(k_cache_strides, row, head, first + tokens, features), keys, inside)
    tl.store(v_cache + offsets(v_cache_strides, row, head, first + tokens, features), values, inside)


@triton.jit
def offsets(strides: tl.tuple, row: tl.tensor, head: tl.tensor, tokens: tl.tensor, features: tl.tensor) -> tl.tensor:
    corner = row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return corner + tokens.to(tl.int64) * strides[2] + features.to(tl.int64) * strides[3]
