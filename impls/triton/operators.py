"""`impls/_operators.py` in Triton. Each kernel reads its input once and writes its result once."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.impls._operators import Pair, Rotation, require_row
from gpt2block.impls.triton.primitives import await_previous_kernel, tile_offsets
from gpt2block.native.library import dense
from gpt2block.native.triton_launch import card_of, launch

TILE, INTERPRETED_TILE = 2048, 65536  # elements of a program, at least
# 2π in two parts, of which the first is an fp32 value.
TURN_HIGH = tl.constexpr(6.2831854820251465)
TURN_LOW = tl.constexpr(2 * math.pi - 6.2831854820251465)
LOG2_E = tl.constexpr(math.log2(math.e))


def tile_of(like: Tensor, width: int, rows: int) -> tuple[int, int]:
    """Whole rows, and few enough of them that a few rows still spread over the card."""
    card, block_n = card_of(like.device), triton.next_power_of_2(width)
    most = max((TILE if card.arch else INTERPRETED_TILE) // block_n, 1)
    return most if rows >= most * card.sms or not card.arch else 1, block_n


def launch_tiles(kernel: Any, grid: tuple[int, ...], tile: tuple[int, int], *args: Any, **constants: Any) -> None:
    device = args[0].device
    overlap = card_of(device).has_dependent_launch
    warps = min(max(tile[0] * tile[1] // 512, 1), 16)
    launch(kernel, grid, device, *args, *tile, overlap, launch_pdl=overlap, num_warps=warps, **constants)


class TritonOperators:
    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Pair:
        (rows, width), out = x.shape, x.new_empty(x.shape)
        require_row("width", width)
        added, total = (None, None) if residual is None else (dense(residual), x.new_empty(x.shape))
        tile = tile_of(x, width, rows)
        tensors = dense(x), added, dense(weight), out, total
        launch_tiles(add_rms_norm, (triton.cdiv(rows, tile[0]),), tile, *tensors, rows, width, eps)
        return out, x if total is None else total

    def rope(self, given: Pair, out: Pair, rotation: Rotation) -> None:
        (tokens, heads, head_dim), kv_heads = given[0].shape, given[1].shape[1]
        half = triton.next_power_of_2(head_dim // 2)
        tile = min(triton.next_power_of_2(heads), max(TILE // half, 1)), half
        launch_tiles(
            rope,
            (tokens, triton.cdiv(max(heads, kv_heads), tile[0])),
            tile,
            *given,
            *out,
            *(view.stride()[:2] for view in (*given, *out)),
            *(value.contiguous() if isinstance(value, Tensor) else value for value in rotation),
            HEADS=heads,
            KV_HEADS=kv_heads,
            HALF=head_dim // 2,
            ON_GPU=bool(card_of(out[0].device).arch),
        )

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        (rows, inner), out = gate.shape, gate.new_empty(gate.shape)
        gate, up = (tensor if tensor.stride(1) == 1 else dense(tensor) for tensor in (gate, up))
        tile = tile_of(gate, min(inner, 512), rows)
        count = triton.cdiv(rows, tile[0]) * triton.cdiv(inner, tile[1])
        launch_tiles(swiglu, (count,), tile, gate, up, out, gate.stride(0), up.stride(0), rows, inner)
        return out

    def masked_softmax(self, scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        (batch, heads, seq, keys), out = scores.shape, scores.new_empty(scores.shape)
        require_row("keys", keys)
        tile = tile_of(scores, keys, rows := batch * heads * seq)
        masking = (None, None) if mask is None else (mask.view(torch.uint8), mask.stride())
        sizes = rows, heads, seq, keys
        grid = (triton.cdiv(rows, tile[0]),)
        launch_tiles(masked_softmax, grid, tile, dense(scores), out, *masking, *sizes, scale, CAUSAL=bool(causal))
        return out


@triton.jit(do_not_specialize=["rows"])
def add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.float32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    offsets, inside = tile_offsets(tl.program_id(0) * BLOCK_M, 0, rows, width, BLOCK_M, BLOCK_N)
    columns = tl.arange(0, BLOCK_N)[None, :]
    await_previous_kernel(OVERLAP)
    values, gamma = tl.load(x + offsets, inside, 0.0), tl.load(weight + columns, columns < width)
    if residual is not None:
        values = (values.to(tl.float32) + tl.load(residual + offsets, inside, 0.0)).to(values.dtype)
        tl.store(total + offsets, values, inside)
    values = values.to(tl.float32)
    tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps) * gamma, inside)


@triton.jit
def rope(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    q_out_strides: tl.tuple,
    k_out_strides: tl.tuple,
    positions: tl.tensor,
    inv_freq: tl.tensor,
    scale: tl.float32,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.float32,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ON_GPU: tl.constexpr,
) -> None:
    """A program takes some heads of one token, which share their angles."""
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
    features = tl.arange(0, BLOCK_HALF)[None, :]
    await_previous_kernel(OVERLAP)
    queries = load_heads(q, q_strides, q_norm, heads, features, eps, HEADS, HALF)
    keys = load_heads(k, k_strides, k_norm, heads, features, eps, KV_HEADS, HALF)
    angles = tl.load(positions + tl.program_id(0)).to(tl.float32) * tl.load(inv_freq + features, features < HALF, 0.0)
    cos, sin = cos_and_sin(angles, ON_GPU)
    store_turned(q_out, q_out_strides, queries, scale * cos, scale * sin, heads, features, HEADS, HALF)
    store_turned(k_out, k_out_strides, keys, scale * cos, scale * sin, heads, features, KV_HEADS, HALF)


@triton.jit
def cos_and_sin(angles: tl.tensor, ON_GPU: tl.constexpr) -> tl.tuple:
    """The hardware's are good to 2^-21 within half a turn, so whole turns are taken off first."""
    if ON_GPU:
        turns = tl.floor(angles * (1 / TURN_HIGH) + 0.5)
        rest = tl.fma(turns, -TURN_LOW, tl.fma(turns, -TURN_HIGH, angles))
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [rest], tl.float32, is_pure=True, pack=1)
        sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [rest], tl.float32, is_pure=True, pack=1)
    else:
        cos, sin = tl.cos(angles), tl.sin(angles)
    return cos, sin


@triton.jit
def load_heads(
    view: tl.tensor,
    strides: tl.tuple,
    norm: tl.tensor,
    heads: tl.tensor,
    features: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tuple:
    """The two halves of each."""
    at = view + tl.program_id(0).to(tl.int64) * strides[0] + heads * strides[1] + features
    inside = (heads < COUNT) & (features < HALF)
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        rstd = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first *= rstd * tl.load(norm + features, features < HALF)
        second *= rstd * tl.load(norm + HALF + features, features < HALF)
    return first, second


@triton.jit
def store_turned(
    view: tl.tensor,
    strides: tl.tuple,
    halves: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.tensor,
    features: tl.tensor,
    COUNT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    at = view + tl.program_id(0).to(tl.int64) * strides[0] + heads * strides[1] + features
    inside = (heads < COUNT) & (features < HALF)
    tl.debug_barrier()  # in place, a small tile's elements are loaded by more threads than store them
    tl.store(at, halves[0] * cos - halves[1] * sin, inside)
    tl.store(at + HALF, halves[1] * cos + halves[0] * sin, inside)


@triton.jit(do_not_specialize=["rows"])
def swiglu(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    across = tl.cdiv(inner, BLOCK_N)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (row < rows) & (column < inner)
    await_previous_kernel(OVERLAP)
    gates = tl.load(gate + row * gate_stride + column, inside).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, inside)
    tl.store(out + row * inner + column, gates / (1 + tl.exp(-gates)) * ups, inside)


@triton.jit(do_not_specialize=["rows", "heads", "seq"])
def masked_softmax(
    scores: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    rows: tl.tensor,
    heads: tl.tensor,
    seq: tl.tensor,
    keys: tl.tensor,
    scale: tl.float32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    offsets, inside = tile_offsets(tl.program_id(0) * BLOCK_M, 0, rows, keys, BLOCK_M, BLOCK_N)
    row, key = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    await_previous_kernel(OVERLAP)
    values, visible = tl.load(scores + offsets, inside, 0.0).to(tl.float32), inside
    if mask is not None:
        corner = (row // seq // heads).to(tl.int64) * mask_strides[0] + (row // seq % heads).to(
            tl.int64
        ) * mask_strides[1]
        at = corner + (row % seq).to(tl.int64) * mask_strides[2] + key * mask_strides[3]
        visible &= tl.load(mask + at, inside, 0) != 0
    if CAUSAL:
        visible &= key <= row % seq + keys - seq
    values = tl.where(visible, values * (scale * LOG2_E), float("-inf"))
    largest = tl.max(values, 1, keep_dims=True)
    shares = tl.exp2(values - tl.where(largest == float("-inf"), 0.0, largest))
    total = tl.sum(shares, 1, keep_dims=True)
    tl.store(out + offsets, shares * tl.where(total == 0, 0.0, 1 / total), inside)
