"""`sampler.advance` in Triton, bound by reading the output layer once. The logits stay in fp32.

Each program of the first kernel scores one group of consecutive words, and notes the group's best score. The k best
words lie in the k best groups, so `append_token` selects among the groups and then only among their words. A tie goes
to the lower token. From Hopper on the kernels use programmatic dependent launch (PDL).
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gpt2block.core.append_kernel import launch_on_gpu
from gpt2block.models.generation import sampler
from gpt2block.models.generation.sampler import Head, State
from gpt2block.native.triton_launch import card_of

GEMV_TILE = 16384  # weights of a program: 64 for each thread, all in flight at once
LARGEST_GROUP = 64  # words. One program selects among those of all the best groups
MOST_GROUPS = 8192  # and it holds all the groups' scores in registers
GEMM_DEPTH, GEMM_ROWS = 64, (16, 64)  # of a tile, with the fewest and the most rows
WARPS = 8
INT32_MAX = tl.constexpr(2**31 - 1)
UNDRAWABLE = tl.constexpr(sampler.UNDRAWABLE)


def advance(
    hidden: Tensor, head: Head, state: State, candidates: int, launch: Callable[..., None] = launch_on_gpu
) -> None:
    (vocabulary, width), batch, device = head.words.shape, len(hidden), hidden.device
    block = triton.next_power_of_2(width)
    group = min(max(1, GEMV_TILE // block), LARGEST_GROUP)
    by_gemv = batch == 1 and vocabulary <= MOST_GROUPS * group
    group = group if by_gemv else LARGEST_GROUP
    groups = triton.cdiv(vocabulary, group)
    scores, maxima = (hidden.new_empty(batch, count, dtype=torch.float32) for count in (vocabulary, groups))
    pdl = card_of(device).has_dependent_launch
    common = {"VOCABULARY": vocabulary, "WIDTH": width, "GROUP": group, "PDL": pdl, "launch_pdl": pdl}
    scoring = head.words, state.seen, state.earliest, state.past, state.factors, scores, maxima
    if by_gemv:
        norm = hidden.contiguous(), head.norm_weight, head.norm_bias, head.eps
        launch(score_by_gemv, (groups,), device, *norm, *scoring, BLOCK=block, num_warps=WARPS, **common)
    else:
        rows = min(max(triton.next_power_of_2(batch), GEMM_ROWS[0]), GEMM_ROWS[1])
        grid, normalised = (groups, triton.cdiv(batch, rows)), sampler.normalised(hidden, head).contiguous()
        launch(score_by_gemm, grid, device, normalised, batch, *scoring, ROWS=rows, DEPTH=GEMM_DEPTH, **common)
    if candidates > sampler.SHORTLIST:
        return sampler.append(sampler.choose(scores, state, candidates), head, state)
    launch(
        append_token,
        (batch,),
        device,
        *(scores, maxima, hidden.new_empty(batch, 2, candidates, dtype=torch.int32), head.embeddings, head.positions),
        **{name: tensor for name, tensor in state._asdict().items() if name != "earliest"},
        capacity=state.tokens.shape[1],
        CANDIDATES=candidates,
        BLOCK_GROUPS=triton.next_power_of_2(max(groups, candidates)),
        BLOCK=block,
        num_warps=WARPS,
        **common,
    )


@triton.jit
def wait_for_input(PDL: tl.constexpr) -> None:
    """Only weights may be read before this."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def processed(logits: tl.tensor, is_seen: tl.tensor, penalty: tl.tensor, is_allowed: tl.tensor) -> tl.tensor:
    """NaN becomes the best score, as it is to PyTorch's argmax."""
    scores = tl.where(is_seen, tl.where(logits < 0, logits * penalty, logits / penalty), logits)
    return tl.where(is_allowed, tl.where(scores == scores, scores, float("inf")), float("-inf"))


@triton.jit
def score_by_gemv(
    hidden: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.float32,
    words: tl.tensor,
    seen: tl.tensor,
    earliest: tl.tensor,
    past: tl.tensor,
    factors: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one row, which each program normalises while its weights arrive."""
    tokens, columns = tl.program_id(0) * GROUP + tl.arange(0, GROUP), tl.arange(0, BLOCK)
    is_word, inside = tokens < VOCABULARY, columns < WIDTH
    offsets = tokens[:, None].to(tl.int64) * WIDTH + columns[None, :]
    weights = tl.load(words + offsets, is_word[:, None] & inside[None, :], 0.0)
    wait_for_input(PDL)
    is_seen, penalty = tl.load(seen + tokens, is_word, 0) != 0, tl.load(factors)
    is_allowed = tl.load(earliest + tokens, is_word, INT32_MAX) <= tl.load(past) + 1

    x = tl.load(hidden + columns, inside, 0.0).to(tl.float32)
    if norm_bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normalised = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(norm_weight + columns, inside, 0.0)
    if norm_bias is not None:
        normalised += tl.load(norm_bias + columns, inside, 0.0)

    result = processed(tl.sum(weights.to(tl.float32) * normalised[None, :], 1), is_seen, penalty, is_allowed)
    tl.store(scores + tokens, result, is_word)
    tl.store(maxima + tl.program_id(0), tl.max(result))


@triton.jit(do_not_specialize=["batch"])
def score_by_gemm(
    normalised: tl.tensor,
    batch: tl.tensor,
    words: tl.tensor,
    seen: tl.tensor,
    earliest: tl.tensor,
    past: tl.tensor,
    factors: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The words are the GEMM's M, which a tensor core wants long, and the rows its N."""
    tokens = (tl.program_id(0) * GROUP + tl.arange(0, GROUP)).to(tl.int64)[:, None]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    is_word, is_row = tokens < VOCABULARY, rows < batch
    wait_for_input(PDL)
    logits = tl.zeros((GROUP, ROWS), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        columns = first + tl.arange(0, DEPTH)
        weights = tl.load(words + tokens * WIDTH + columns[None, :], is_word & (columns[None, :] < WIDTH), 0.0)
        x = tl.load(normalised + rows * WIDTH + columns[:, None], is_row & (columns[:, None] < WIDTH), 0.0)
        logits = tl.dot(weights, x, logits, input_precision="ieee")

    is_seen = tl.load(seen + rows * VOCABULARY + tokens, is_word & is_row, 0) != 0
    is_allowed = tl.load(earliest + tokens, is_word, INT32_MAX) <= tl.load(past + rows, is_row, 0) + 1
    result = processed(logits, is_seen, tl.load(factors), is_allowed)
    tl.store(scores + rows * VOCABULARY + tokens, result, is_word & is_row)
    tl.store(maxima + rows * tl.num_programs(0) + tl.program_id(0), tl.max(result, 0, keep_dims=True), is_row)


@triton.jit
def best_of(
    scores: tl.tensor, indices: tl.tensor, size: tl.constexpr, selected: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Those of the rising `indices` into `size` scores that have the highest, in rising order.

    A bisection finds the lowest score that is kept, at a fraction of the cost of a sort. The kept indices are then
    compacted through `selected`.
    """
    bits = tl.load(scores + indices, indices < size, float("-inf")).to(tl.int32, bitcast=True)
    keys = bits ^ ((bits >> 31) & INT32_MAX)  # in the order of the scores
    if COUNT == 1:
        best = tl.max((keys.to(tl.int64) << 32) | (indices ^ INT32_MAX).to(tl.int64), 0, keep_dims=True)
        kept = (best & INT32_MAX).to(tl.int32) ^ INT32_MAX
    else:
        lowest, step = tl.full((), -INT32_MAX - 1, tl.int64), tl.full((), INT32_MAX + 1, tl.int64)
        while step > 0:
            count = tl.sum((keys >= (lowest + step).to(tl.int32)).to(tl.int32))
            lowest = tl.where(count >= COUNT, lowest + step, lowest)
            step = tl.where(count == COUNT, 0, step >> 1)
        is_above, is_tied = keys > lowest.to(tl.int32), keys == lowest.to(tl.int32)
        room = COUNT - tl.sum(is_above.to(tl.int32))
        is_kept = is_above | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= room))
        tl.store(selected + tl.cumsum(is_kept.to(tl.int32), 0) - 1, indices, is_kept)
        tl.debug_barrier()
        kept = tl.load(selected + tl.arange(0, COUNT))
    return kept


@triton.jit
def draw(best: tl.tensor, tokens: tl.tensor, noise: tl.tensor, factors: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """`best` holds the scores of `tokens`. They are few enough to compare each with all others."""
    temperature, top_p, highest = tl.load(factors + 1), tl.load(factors + 2), tl.max(best)
    is_higher = best[None, :] > best[:, None]
    is_ahead = is_higher | ((best[None, :] == best[:, None]) & (tokens[None, :] < tokens[:, None]))
    shares = tl.where(tl.sum(is_higher.to(tl.int32), 1) < top_k, tl.exp((best - highest) / temperature), 0.0)
    from_here_on = tl.sum(tl.where(is_ahead, 0.0, shares[None, :]), 1)
    within_top_p = (from_here_on > (1 - top_p) * tl.sum(shares)) | (tl.sum(is_ahead.to(tl.int32), 1) == 0)
    odds = tl.where(within_top_p, shares / noise, 0.0)
    winner = tl.min(tl.where(odds == tl.max(odds), tokens, INT32_MAX))
    return tl.where((tl.abs(highest) < float("inf")) & (winner < INT32_MAX), winner, UNDRAWABLE)


@triton.jit(do_not_specialize=["capacity"])
def append_token(
    scores: tl.tensor,
    maxima: tl.tensor,
    selected: tl.tensor,
    embeddings: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    past: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    ended: tl.tensor,
    seen: tl.tensor,
    noise: tl.tensor,
    is_eos: tl.tensor,
    factors: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program serves one row."""
    GROUPS: tl.constexpr = (VOCABULARY + GROUP - 1) // GROUP
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_input(PDL)
    column, has_ended, pad = tl.load(past + row) + 1, tl.load(ended + row) != 0, tl.load(counts + 1)
    if positions is not None:
        place = tl.load(positions + (column - tl.load(start + row)) * WIDTH + features, features < WIDTH)

    scores += row * VOCABULARY
    selected += row * 2 * CANDIDATES
    groups = best_of(maxima + row * GROUPS, tl.arange(0, BLOCK_GROUPS), GROUPS, selected, CANDIDATES)
    members = tl.reshape(groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], (CANDIDATES * GROUP,))
    shortlist = best_of(scores, members, VOCABULARY, selected + CANDIDATES, CANDIDATES)
    if CANDIDATES == 1:
        chosen = tl.max(shortlist)
    else:
        best = tl.load(scores + shortlist, shortlist < VOCABULARY, float("-inf"))
        drawn = tl.load(noise + row * VOCABULARY + shortlist, shortlist < VOCABULARY, 1.0)
        chosen = draw(best, shortlist, drawn, factors, tl.load(counts))

    token = tl.where(has_ended, pad, chosen.to(tl.int64))
    word = tl.maximum(token, 0)
    ends = tl.load(is_eos + word) != 0
    embedding = tl.load(embeddings + word * WIDTH + features, features < WIDTH).to(tl.float32)
    if positions is not None:
        embedding += place.to(tl.float32)
    tl.store(x + row * WIDTH + features, embedding, features < WIDTH)
    tl.store(tokens + row * capacity + column, token)
    tl.store(seen + row * VOCABULARY + word, 1)
    tl.debug_barrier()  # every thread has read `past` and `ended`
    tl.store(past + row, column)
    tl.store(ended + row, has_ended | ends)
