"""`decoder.advance` in two launches, of which the first is bound by reading the vocabulary once.

A program of `best_of_words` normalises the hidden state itself, scores a few words, and leaves only its best. The one
program of `take_best` picks among those, and prepares the next step. Both round where PyTorch does, and break a tie
as it does, towards the lower token.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.core.dense_cache_kernel import launch_on_gpu
from gpt2block.models.decoder import Head, State

TILE = 16384  # weights of a program: 64 for each thread, all in flight at once
WARPS = 8


def advance(hidden: Tensor, head: Head, state: State, launch: Callable[..., None] = launch_on_gpu) -> None:
    (vocabulary, width), device = head.words.shape, hidden.device
    block = triton.next_power_of_2(width)
    words = max(1, TILE // block)
    programs = triton.cdiv(vocabulary, words)
    scores, tokens = (hidden.new_empty(programs, dtype=dtype) for dtype in (torch.float32, torch.int32))
    sizes = {"VOCABULARY": vocabulary, "WIDTH": width, "BLOCK": block, "num_warps": WARPS}
    norm = hidden.contiguous(), head.norm_weight, head.norm_bias, head.eps
    launch(best_of_words, (programs,), device, *norm, head.words, scores, tokens, WORDS=words, **sizes)
    launch(
        take_best,
        (1,),
        device,
        *(scores, tokens, head.words, head.positions, *state, len(state.tokens) - 1),
        COUNT=programs,
        BLOCK_COUNT=triton.next_power_of_2(programs),
        **sizes,
    )


@triton.jit
def best_of_words(
    hidden: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.float32,
    words: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    weights = tl.load(words + offsets, (rows < VOCABULARY)[:, None] & inside[None, :], 0.0)  # arrives during the norm

    x = tl.load(hidden + columns, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    normed = unit * tl.load(norm_weight + columns, inside, 0.0) + tl.load(norm_bias + columns, inside, 0.0)
    normed = normed.to(weights.dtype).to(tl.float32)

    logits = tl.sum(weights.to(tl.float32) * normed[None, :], 1).to(weights.dtype).to(tl.float32)
    logits = tl.where(rows < VOCABULARY, logits, float("-inf"))
    best = tl.max(logits)
    tl.store(scores + tl.program_id(0), best)
    tl.store(tokens + tl.program_id(0), tl.min(tl.where(logits == best, rows, VOCABULARY)))


@triton.jit(do_not_specialize=["last"])
def take_best(
    scores: tl.tensor,
    tokens: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    text: tl.tensor,
    past: tl.tensor,
    x: tl.tensor,
    last: tl.tensor,  # position of `text`
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    following = tl.load(past) + 1
    position = tl.minimum(following, last)
    index = tl.arange(0, BLOCK_COUNT)
    score = tl.load(scores + index, index < COUNT, float("-inf"))
    candidates = tl.load(tokens + index, index < COUNT, VOCABULARY)
    token = tl.min(tl.where(score == tl.max(score), candidates, VOCABULARY))
    token = tl.minimum(token, VOCABULARY - 1).to(tl.int64)  # NaN equals nothing, and leaves no candidate

    columns = tl.arange(0, BLOCK)
    word = tl.load(words + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    place = tl.load(positions + position * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(x + columns, word + place, columns < WIDTH)
    tl.store(text + position, token)
    tl.debug_barrier()  # every thread has read `past`
    tl.store(past, following)
