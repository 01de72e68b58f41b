"""Attention over a paged cache, in the manner of Flash-Decoding.

A program takes one KV head of one row, with all its query heads as rows of one tile, and one split of that row's keys.
With more than one split, a second kernel merges their results by their log-sum-exp, in a fixed order.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.paged_cache import Scales
from gpt2block.impls._fp8 import OLDEST_ARCH
from gpt2block.impls.triton.primitives import await_previous_kernel
from gpt2block.native.library import contiguous
from gpt2block.native.triton_launch import card_of, launch

PROGRAMS_PER_SM = 8  # more than are resident, so that short rows fill the gaps which long ones leave
MOST_SPLITS = 64
LOG2_E = tl.constexpr(math.log2(math.e))
EMPTY_MAX = tl.constexpr(-(2.0**127))  # finite, so that two of them differ by zero


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    causal: bool,
    scale: float,
    *,
    start: Tensor | None,
    length: Tensor,
    kv_scales: Scales | None = None,
    splits: int = 0,
    block_m: int = 0,
    block_n: int = 0,
    num_warps: int = 4,
    num_stages: int = 2,
    **_dense_only: Any,
) -> Tensor:
    (batch, seq, heads, head_dim), card = q.shape, card_of(q.device)
    if not card.arch and q.dtype is torch.bfloat16:
        raise Unsupported("On a CPU, Triton's interpreter cannot compute in bf16. Use fp32 or fp16.")
    if kv_scales and 0 < card.arch < OLDEST_ARCH:
        raise Unsupported(
            f"Triton reads an FP8 cache from sm_{OLDEST_ARCH} on, not on sm_{card.arch}. Use attention=eager."
        )
    group, capacity, block_d = (
        heads // k.shape[2],
        pages.shape[1] * k.shape[1],
        max(triton.next_power_of_2(head_dim), 16),
    )
    block_m = block_m or min(max(triton.next_power_of_2(seq * group), 16), 64)
    block_n = block_n or (64 if q.element_size() == 2 else 32)
    tiles = batch * k.shape[2] * triton.cdiv(seq * group, block_m)
    splits = min(splits or max(PROGRAMS_PER_SM * card.sms // tiles, 1), triton.cdiv(capacity, block_n), MOST_SPLITS)
    out, partials, sums = q.new_empty(q.shape), None, None
    if splits > 1:
        partials = q.new_empty(*q.shape[:3], splits, head_dim, dtype=torch.float32)
        sums = q.new_empty(*q.shape[:3], splits, dtype=torch.float32)
    k_scale, v_scale = (each if isinstance(each, Tensor) else float(each) for each in kv_scales or (1, 1))
    shared = {"HEAD_DIM": head_dim, "BLOCK_D": block_d, "OVERLAP": card.has_dependent_launch}
    shared["launch_pdl"] = card.has_dependent_launch
    launch(
        attend_in_pages,
        (tiles, splits),
        q.device,
        *(q, k, v, pages),
        *(tensor.stride() for tensor in (q, k, v, pages)),
        *contiguous(start, length),
        *(out if partials is None else partials, sums),
        *(seq, capacity, len(k), scale, k_scale, v_scale),
        KV_HEADS=k.shape[2],
        GROUP=group,
        PAGE_SIZE=k.shape[1],
        CAUSAL=bool(causal),
        SCALES_ON_DEVICE=sum(bit for bit, each in ((1, k_scale), (2, v_scale)) if isinstance(each, Tensor)),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=num_warps,
        num_stages=num_stages,
        **shared,
    )
    if splits > 1:
        block_s = triton.next_power_of_2(splits)
        launch(merge_splits, (batch * seq * heads,), q.device, partials, sums, out, splits, BLOCK_S=block_s, **shared)
    return out


@triton.jit(do_not_specialize=["seq", "capacity", "page_count"])
def attend_in_pages(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    pages: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    pages_strides: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    seq: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    scale: tl.float32,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALES_ON_DEVICE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`out` has a result for each split. If there are several, `sums` gets their log-sum-exps, in base 2."""
    tiles, kv_head = tl.cdiv(seq * GROUP, BLOCK_M), (tl.program_id(0) % KV_HEADS).to(tl.int64)
    row, top = (tl.program_id(0) // KV_HEADS // tiles).to(tl.int64), tl.program_id(0) // KV_HEADS % tiles * BLOCK_M
    queries, features = top + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    tokens, heads = queries // GROUP, kv_head * GROUP + queries % GROUP
    inside = (tokens < seq) & (features < HEAD_DIM)
    await_previous_kernel(OVERLAP)
    query = tl.load(q + offsets(q_strides, row, tokens, heads, features), inside, 0.0)
    to_log2 = scale * LOG2_E * (tl.load(k_scale) if SCALES_ON_DEVICE & 1 else k_scale)

    end = tl.minimum(tl.maximum(tl.load(length + row), 0), capacity)
    offset = tl.maximum(end - seq, 0)
    if CAUSAL:
        end = tl.minimum(end, offset + (top + BLOCK_M - 1) // GROUP + 1)
    first = 0 * end if start is None else tl.minimum(tl.maximum(tl.load(start + row), 0), end)
    share = tl.cdiv(tl.cdiv(end - first, BLOCK_N), tl.num_programs(1)) * BLOCK_N
    first += tl.program_id(1) * share
    end = tl.minimum(end, first + share)

    row_max, row_sum = tl.full((BLOCK_M, 1), EMPTY_MAX, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    acc, strayed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_N,), tl.int32)
    for left in range(first, end, BLOCK_N):
        keys = left + tl.arange(0, BLOCK_N)
        page = tl.load(pages + row * pages_strides[0] + keys // PAGE_SIZE * pages_strides[1], keys < end, 0)
        in_pool = (page >= 0) & (page < page_count)
        strayed |= (~in_pool).to(tl.int32)
        valid, slots = ((keys < end) & in_pool)[:, None] & (features < HEAD_DIM), (keys % PAGE_SIZE)[:, None]
        key = tl.load(k + offsets(k_strides, page[:, None], slots, kv_head, features), valid, 0.0).to(query.dtype)
        value = tl.load(v + offsets(v_strides, page[:, None], slots, kv_head, features), valid, 0.0).to(query.dtype)
        visible = keys[None, :] < (tl.minimum(end, offset + tokens + 1) if CAUSAL else end)
        scores = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * to_log2, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        p, correction = tl.exp2(scores - new_max), tl.exp2(row_max - new_max)
        acc = tl.dot(p.to(query.dtype), value, acc * correction, input_precision="ieee")
        row_max, row_sum = new_max, row_sum * correction + tl.sum(p, 1, keep_dims=True)

    row_sum = tl.where(tl.max(strayed) > 0, float("nan"), tl.where(row_sum == 0, 1.0, row_sum))
    acc *= (tl.load(v_scale) if SCALES_ON_DEVICE & 2 else v_scale) / row_sum
    result = ((row * seq + tokens) * (KV_HEADS * GROUP) + heads) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + result * HEAD_DIM + features, acc, inside)
    if sums is not None:
        tl.store(sums + result, row_max + tl.log2(row_sum), tokens < seq)


@triton.jit
def offsets(strides: tl.tuple, outer: tl.tensor, tokens: tl.tensor, heads: tl.tensor, features: tl.tensor) -> tl.tensor:
    return (
        outer.to(tl.int64) * strides[0] + tokens.to(tl.int64) * strides[1] + heads * strides[2] + features * strides[3]
    )


@triton.jit(do_not_specialize=["count"])
def merge_splits(
    partials: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK_S: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one head of one token."""
    head, splits, features = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK_S)[:, None],
        tl.arange(0, BLOCK_D)[None, :],
    )
    await_previous_kernel(OVERLAP)
    logs = tl.load(sums + head * count + splits, splits < count, float("-inf"))
    results = tl.load(
        partials + (head * count + splits) * HEAD_DIM + features, (splits < count) & (features < HEAD_DIM), 0.0
    )
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(weights * results, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + features, merged, features < HEAD_DIM)
