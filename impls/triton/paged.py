"""Attention over a paged cache, in the manner of Flash-Decoding.

A program takes one KV head of one row, with all its query heads as rows of one tile, and one split of that row's keys.
With more than one split, a second kernel merges their results by their log-sum-exp, in a fixed order.

The splits of all rows are numbered through. Each row has one, and the rest go to the rows in proportion to their keys.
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
MOST_SPLITS = 64  # of the average row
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
    block_m = block_m or min(max(triton.next_power_of_2(seq * group), 16), 64 if q.element_size() == 2 else 32)
    block_n = block_n or (64 if q.element_size() == 2 else 32)
    tiles = batch * k.shape[2] * triton.cdiv(seq * group, block_m)
    fewest = 2 if seq == 1 else 1  # with one, a long row could get no more than a short one
    splits = splits or max(PROGRAMS_PER_SM * card.sms // tiles, fewest)
    splits = min(splits, triton.cdiv(capacity, block_n), MOST_SPLITS)
    out, partials, sums = q.new_empty(q.shape), None, None
    if splits > 1:
        partials = q.new_empty(batch * splits, seq, heads, head_dim, dtype=torch.float32)
        sums = q.new_empty(batch * splits, seq, heads, dtype=torch.float32)
    counts = (*contiguous(start, length), capacity, batch, splits)
    k_scale, v_scale = (each if isinstance(each, Tensor) else float(each) for each in kv_scales or (1, 1))
    shared = {"HEAD_DIM": head_dim, "BLOCK_D": block_d, "OVERLAP": card.has_dependent_launch}
    shared["launch_pdl"] = card.has_dependent_launch
    shared["BLOCK_B"] = max(triton.next_power_of_2(batch), 128) if splits > 1 else 0
    launch(
        attend_in_pages,
        (tiles * splits,),
        q.device,
        *(q, k, v, pages),
        *(tensor.stride() for tensor in (q, k, v, pages)),
        *counts,
        *(out if partials is None else partials, sums),
        *(seq, len(k), scale, k_scale, v_scale),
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
        results, block_s = seq * heads, max(triton.next_power_of_2(splits), 16)
        launch(
            merge_splits, (batch * results,), q.device, partials, sums, out, *counts, results, BLOCK_S=block_s, **shared
        )
    return out


@triton.jit(do_not_specialize=["capacity", "batch", "splits", "seq", "page_count"])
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
    capacity: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    seq: tl.tensor,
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
    BLOCK_B: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`out` has a result for each split. If there are several, `sums` gets their log-sum-exps, in base 2."""
    tiles, kv_head = tl.cdiv(seq * GROUP, BLOCK_M), tl.program_id(0) % KV_HEADS
    split, top = tl.program_id(0) // KV_HEADS // tiles, tl.program_id(0) // KV_HEADS % tiles * BLOCK_M
    queries, features = top + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    tokens, heads = queries // GROUP, kv_head * GROUP + queries % GROUP
    inside = (tokens < seq) & (features < HEAD_DIM)
    await_previous_kernel(OVERLAP)
    if sums is None:
        row, split_in_row, count = split, 0, 1
    else:
        counts = splits_by_row(start, length, capacity, batch, splits, BLOCK_B)
        row = tl.sum((tl.cumsum(counts, 0) <= split).to(tl.int32))
        if row >= batch:  # the counts are rounded down
            return
        first_split, count = splits_of(row, counts)
        split_in_row = split - first_split
    table = pages + row.to(tl.int64) * pages_strides[0]
    query = tl.load(q + offsets(q_strides, row, tokens, heads, features), inside, 0.0)
    to_log2 = scale * LOG2_E * (tl.load(k_scale) if SCALES_ON_DEVICE & 1 else k_scale)

    first, end = valid_keys(start, length, capacity, row, batch)
    offset = tl.maximum(end - seq, 0)
    if CAUSAL:
        end = tl.minimum(end, offset + (top + BLOCK_M - 1) // GROUP + 1)
    first = tl.minimum(first, end)
    share = tl.cdiv(tl.cdiv(end - first, BLOCK_N), count) * BLOCK_N
    first += split_in_row * share
    end = tl.minimum(end, first + share)

    row_max, row_sum = tl.full((BLOCK_M, 1), EMPTY_MAX, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    acc, strayed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_N,), tl.int32)
    for left in range(first, end, BLOCK_N):
        keys = left + tl.arange(0, BLOCK_N)
        page = tl.load(table + keys // PAGE_SIZE * pages_strides[1], keys < end, 0)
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
    result = split.to(tl.int64) * (seq * KV_HEADS * GROUP) + (tokens * (KV_HEADS * GROUP) + heads)
    tl.store(out + result * HEAD_DIM + features, acc, inside)
    if sums is not None:
        tl.store(sums + result, row_max + tl.log2(row_sum), tokens < seq)


@triton.jit
def offsets(strides: tl.tuple, outer: tl.tensor, tokens: tl.tensor, heads: tl.tensor, features: tl.tensor) -> tl.tensor:
    return (
        outer.to(tl.int64) * strides[0]
        + tokens.to(tl.int64) * strides[1]
        + heads.to(tl.int64) * strides[2]
        + features * strides[3]
    )


@triton.jit
def valid_keys(start: tl.tensor, length: tl.tensor, capacity: tl.tensor, rows: tl.tensor, batch: tl.tensor) -> tl.tuple:
    """Each row's first key and the end of its keys, cut to the table."""
    end = tl.minimum(tl.maximum(tl.load(length + rows, rows < batch, 0), 0), capacity)
    first = 0 * end if start is None else tl.minimum(tl.maximum(tl.load(start + rows, rows < batch, 0), 0), end)
    return first, end


@triton.jit
def splits_by_row(
    start: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    BLOCK_B: tl.constexpr,
) -> tl.tensor:
    """At most `batch * splits` in all, and none for the rows past the batch."""
    rows = tl.arange(0, BLOCK_B)
    first, end = valid_keys(start, length, capacity, rows, batch)
    keys = (end - first).to(tl.int64)
    more = keys * (batch * (splits - 1)) // tl.maximum(tl.sum(keys), 1)
    return tl.where(rows < batch, 1 + more.to(tl.int32), 0)


@triton.jit
def splits_of(row: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The row's first split, and how many it has."""
    rows = tl.arange(0, counts.shape[0])
    return tl.sum(tl.where(rows < row, counts, 0)), tl.sum(tl.where(rows == row, counts, 0))


@triton.jit(do_not_specialize=["capacity", "batch", "splits", "results"])
def merge_splits(
    partials: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    results: tl.tensor,
    BLOCK_S: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_B: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one head of one token, which is one of a row's `results`."""
    row, result, features = tl.program_id(0) // results, tl.program_id(0) % results, tl.arange(0, BLOCK_D)[None, :]
    # The counts are final by now, since the first kernel lets this one start only after its own wait.
    first, count = splits_of(row, splits_by_row(start, length, capacity, batch, splits, BLOCK_B))
    await_previous_kernel(OVERLAP)
    row_max, row_sum = tl.full((1, 1), EMPTY_MAX, tl.float32), tl.zeros((1, 1), tl.float32)
    acc = tl.zeros((1, BLOCK_D), tl.float32)
    for top in range(0, count, BLOCK_S):
        own = top + tl.arange(0, BLOCK_S)[:, None]
        at = (first + own).to(tl.int64) * results + result
        logs = tl.load(sums + at, own < count, float("-inf"))
        values = tl.load(partials + at * HEAD_DIM + features, (own < count) & (features < HEAD_DIM), 0.0)
        new_max = tl.maximum(row_max, tl.max(logs, 0, keep_dims=True))
        weights, correction = tl.exp2(logs - new_max), tl.exp2(row_max - new_max)
        acc = acc * correction + tl.sum(weights * values, 0, keep_dims=True)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(weights, 0, keep_dims=True)
    tl.store(out + tl.program_id(0).to(tl.int64) * HEAD_DIM + features, acc / row_sum, features < HEAD_DIM)
