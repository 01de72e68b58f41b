"""Attention that never stores its scores: FlashAttention's online softmax.

A program owns `block_m` queries of one head and walks the keys `block_n` at a time (tiles.py has the shapes). For each
query it keeps the largest score so far (`row_max`), the sum of the unnormalised probabilities (`row_sum`) and the
accumulator of P @ V, and rescales the last two whenever `row_max` grows. Only steps that cross the diagonal or the end
of the sequence pay for a mask.

Under a causal mask the last queries have the most keys, so their programs start first and the short ones fill the
gaps. Heads go in groups whose keys and values fit in L2 together.

Padding and caches are a variant of their own, MASKED. It reads keys and values through masked pointers, since TMA
would also bring in the invalid ones, and a probability of zero does not cancel a NaN.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.precision import dtype_name, torch_dtype
from gpt2block.impls.triton.primitives import as_operand, await_previous_kernel, multiply_add
from gpt2block.impls.triton.tiles import for_attention
from gpt2block.native.library import contiguous, dense, has_vector_strides
from gpt2block.native.triton_launch import card_of, describe, launch

GROUP_BYTES = 16 * 2**20  # of keys and values: a third of an H100's L2, which holds shared lines twice
LOWEST = tl.constexpr(-3e38)  # stands for -inf where that would be subtracted from itself


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    matmul: str | None,
    start: Tensor | None = None,
    length: Tensor | None = None,
    out_scale: Tensor | None = None,
    **tunables: Any,
) -> Tensor:
    """With `out_scale`, the result is FP8 codes of that scale."""
    if not scale > 0:
        raise UsageError(f"triton's attention takes a positive scale, and got {scale}. Put the sign into q.")
    batch, seq, heads, head_dim = q.shape
    card = card_of(q.device)
    out = q.new_empty(q.shape, dtype=None if out_scale is None else torch_dtype("fp8"))
    matmul = matmul or dtype_name(q.dtype)
    precision = "mixed" if matmul == "fp16" and q.element_size() == 4 else matmul
    tile = for_attention(card, precision, batch * heads, seq, head_dim)._replace(**tunables)
    block_d = max(16, triton.next_power_of_2(head_dim))

    views = [(t if has_vector_strides(t) else dense(t)).transpose(1, 2) for t in (q, k, v, out)]
    masked = start is not None or length is not None or k.shape[1] != seq
    tma = tile.tma and not masked and all(map(has_vector_strides, views))
    tokens = tile.block_m, tile.block_n, tile.block_n, tile.block_m
    groups = min(batch * heads, triton.cdiv(2 * k.numel() * k.element_size(), GROUP_BYTES))
    launch(
        attention,
        (triton.cdiv(batch * heads, groups), triton.cdiv(seq, tile.block_m), groups),
        q.device,
        *(describe(view, (1, 1, count, block_d), tma) for view, count in zip(views, tokens, strict=True)),
        *(None if tma else view.stride()[:3] for view in views),
        *(batch, heads, seq, scale * math.log2(math.e), k.shape[1]),
        *contiguous(start, length),
        out_scale,
        GROUP=heads // k.shape[2],
        HEAD_DIM=head_dim,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_D=block_d,
        CAUSAL=bool(causal),
        MASKED=masked,
        MATMUL=matmul,
        OVERLAP=card.has_dependent_launch,
        launch_pdl=card.has_dependent_launch,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


@triton.jit(do_not_specialize=["batch", "heads", "seq", "capacity"])
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    batch: tl.tensor,
    heads: tl.tensor,
    seq: tl.tensor,
    log2_scale: tl.tensor,  # the scale times log2(e), since the hardware's exponential is base 2
    capacity: tl.tensor,  # of k and v
    starts: tl.tensor,
    lengths: tl.tensor,
    out_scale: tl.tensor,
    GROUP: tl.constexpr,  # how many query heads read one KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASKED: tl.constexpr,
    MATMUL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    index = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if index >= batch * heads:  # the last group can be short
        return
    head = (index // heads, index % heads)
    kv_head = (head[0], head[1] // GROUP)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M

    if MASKED:  # from here on, keys count from the first valid one
        skipped, valid = bound(starts, head[0], 0, capacity), bound(lengths, head[0], capacity, capacity)
        diagonal = first + tl.maximum(valid - seq, 0) - skipped
        valid -= skipped
        k += skipped.to(tl.int64) * k_strides[2]
        v += skipped.to(tl.int64) * v_strides[2]
    else:
        diagonal, valid = first, seq

    # Each query sees the keys before its limit. All of them see those before `shared`, and none those from `end`.
    if CAUSAL:
        limits = diagonal + 1 + tl.arange(0, BLOCK_M)[:, None]
        shared, end = diagonal + 1, tl.minimum(diagonal + BLOCK_M, valid)
        if MASKED:  # padding on the right sits past the last valid key
            limits, shared = tl.minimum(limits, valid), tl.minimum(shared, valid)
    else:
        limits, shared, end = valid, valid, valid

    queries = as_operand(load_tokens(q, q_strides, head, first, seq, BLOCK_M, HEAD_DIM, BLOCK_D), MATMUL)
    row_max = tl.full((BLOCK_M,), LOWEST if MASKED else float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, end, BLOCK_N):
        keys = as_operand(load_tokens(k, k_strides, kv_head, start, valid, BLOCK_N, HEAD_DIM, BLOCK_D), MATMUL)
        scores = multiply_add(queries, keys.T, None, MATMUL)
        if start + BLOCK_N > shared:
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < limits - start, scores, float("-inf"))

        # Unless MASKED, every query sees key 0, so `row_max` is finite from the first step on.
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1) * log2_scale)
        probabilities = tl.exp2(scores * log2_scale - row_max[:, None])
        rescale = tl.exp2(old_max - row_max)
        row_sum = row_sum * rescale + tl.sum(probabilities, 1)
        values = as_operand(load_tokens(v, v_strides, kv_head, start, valid, BLOCK_N, HEAD_DIM, BLOCK_D), MATMUL)
        probabilities = as_operand(probabilities, MATMUL).to(values.dtype)
        acc = multiply_add(probabilities, values, acc * rescale[:, None], MATMUL)

    if MASKED:
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    result = acc * (1 / row_sum)[:, None]
    if out_scale is not None:  # an infinity would saturate, so it is made NaN
        result = result / tl.load(out_scale) + 0 * result
    if out_strides is None:
        out.store([head[0], head[1], first, 0], result.to(out.dtype).reshape(1, 1, BLOCK_M, BLOCK_D))
    else:
        pointers, inside = token_pointers(out, out_strides, head, first, seq, BLOCK_M, HEAD_DIM, BLOCK_D)
        tl.store(pointers, result, inside)


@triton.jit
def bound(counts: tl.tensor, row: tl.tensor, default: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """A row's start or length, held inside the keys that exist."""
    if counts is None:  # noqa: SIM108 (only a statement is decided at compile time)
        count = default
    else:
        count = tl.load(counts + row)
    return tl.minimum(tl.maximum(count, 0), capacity)


@triton.jit
def load_tokens(
    view: tl.tensor,
    strides: tl.tuple,
    head: tl.tuple,
    start: tl.tensor,
    seq: tl.tensor,
    COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """`COUNT` tokens of one head, with zeros past the edges. `view` is a pointer with strides, or a TMA descriptor."""
    if strides is None:
        tokens = view.load([head[0], head[1], start, 0]).reshape(COUNT, BLOCK_D)
    else:
        pointers, inside = token_pointers(view, strides, head, start, seq, COUNT, HEAD_DIM, BLOCK_D)
        tokens = tl.load(pointers, inside, 0.0)
    return tokens


@triton.jit
def token_pointers(
    view: tl.tensor,
    strides: tl.tuple,
    head: tl.tuple,
    start: tl.tensor,
    seq: tl.tensor,
    COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    tokens, features = tl.arange(0, COUNT)[:, None], tl.arange(0, BLOCK_D)[None, :]
    corner = view + head[0].to(tl.int64) * strides[0] + head[1].to(tl.int64) * strides[1]
    corner += tl.cast(start, tl.int64) * strides[2]
    return corner + (tokens.to(tl.int64) * strides[2] + features), (tokens < seq - start) & (features < HEAD_DIM)
