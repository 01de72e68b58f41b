"""From the last block's output to the next step's input, in PyTorch. `sampler_kernels` does the same in Triton.

Every setting is a tensor at a fixed address, so that one CUDA graph serves them all. A draw is the token with the
largest probability over exponential noise, as in `torch.multinomial`, so a seed gives Hugging Face's tokens.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.models.generation.request import Request, Sampling

GREEDY, SHORTLIST = 1, 64  # numbers of candidates
UNDRAWABLE = -1  # in place of a token, where the scores are no distribution


class Head(NamedTuple):
    embeddings: Tensor  # (vocabulary, width)
    positions: Tensor | None  # learned ones: (most_positions, width)
    norm_weight: Tensor
    norm_bias: Tensor | None  # None for an RMSNorm
    words: Tensor  # (vocabulary, width): the output layer
    eps: float
    most_positions: int


class State(NamedTuple):
    """A batch of texts in the making."""

    tokens: Tensor  # (batch, capacity) int64
    past: Tensor  # (batch,) int32: the column of the newest token
    start: Tensor  # (batch,) int32: the column at position 0
    x: Tensor  # (batch, 1, width): the newest token's embedding
    ended: Tensor  # (batch,) bool
    seen: Tensor  # (batch, vocabulary) bool: the tokens that the repetition penalty applies to
    noise: Tensor  # (batch, vocabulary) fp32, drawn anew for each token
    earliest: Tensor  # (vocabulary,) int32, as in `Sampling`
    is_eos: Tensor  # (vocabulary,) bool
    factors: Tensor  # fp32: penalty, temperature and top_p
    counts: Tensor  # int64: top_k and the padding token

    @classmethod
    def allocate(cls, head: Head, batch: int, capacity: int) -> Self:
        (vocabulary, width), zeros = head.words.shape, head.words.new_zeros
        return cls(
            tokens=zeros(batch, capacity, dtype=torch.int64),
            past=zeros(batch, dtype=torch.int32),
            start=zeros(batch, dtype=torch.int32),
            x=zeros(batch, 1, width),
            ended=zeros(batch, dtype=torch.bool),
            seen=zeros(batch, vocabulary, dtype=torch.bool),
            noise=zeros(batch, vocabulary, dtype=torch.float32),
            earliest=zeros(vocabulary, dtype=torch.int32),
            is_eos=zeros(vocabulary, dtype=torch.bool),
            factors=zeros(3, dtype=torch.float32),
            counts=zeros(2, dtype=torch.int64),
        )

    def begin(self, request: Request) -> None:
        sampling, seq, vocabulary = request.sampling, request.prompt.shape[1], len(self.is_eos)
        for tensor in (self.tokens, self.start, self.ended, self.earliest, self.is_eos):
            tensor.zero_()
        self.tokens[:, :seq] = request.prompt
        self.past.fill_(seq - 1)
        if request.start is not None:
            self.start.copy_(request.start)
        self.is_eos[list(request.eos)] = True
        self.earliest[list(sampling.earliest)] = self.earliest.new_tensor(list(sampling.earliest.values()))
        top_k = min(sampling.top_k or vocabulary, vocabulary)
        self.factors.copy_(self.factors.new_tensor([sampling.penalty, sampling.temperature, sampling.top_p]))
        self.counts.copy_(self.counts.new_tensor([top_k, request.pad]))
        if sampling.penalty != 1:
            unpenalised = torch.as_tensor(sampling.unpenalised, device=self.seen.device).view(-1, 1)
            counted = torch.arange(seq, device=self.seen.device) >= unpenalised
            rows, columns = counted.expand_as(request.prompt).nonzero(as_tuple=True)
            self.seen.zero_()
            self.seen[rows, self.tokens[rows, columns]] = True


def candidates_for(sampling: Sampling, vocabulary: int) -> int:
    """How many of the best tokens have to be ranked."""
    if not sampling.is_random:
        return GREEDY
    return SHORTLIST if (sampling.top_k or vocabulary) <= SHORTLIST else vocabulary


def advance(hidden: Tensor, head: Head, state: State, candidates: int) -> None:
    """Appends the tokens that follow from `hidden`, the last block's `(batch, width)` output for the newest ones."""
    logits = F.linear(normalised(hidden, head), head.words).float()
    penalty = state.factors[0]
    scores = torch.where(state.seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    scores.masked_fill_(state.earliest > state.past[:, None] + 1, -torch.inf)
    append(choose(scores, state, candidates), head, state)


def normalised(hidden: Tensor, head: Head) -> Tensor:
    if head.norm_bias is None:
        return F.rms_norm(hidden, hidden.shape[1:], head.norm_weight, head.eps)
    return F.layer_norm(hidden, hidden.shape[1:], head.norm_weight, head.norm_bias, head.eps)


def choose(scores: Tensor, state: State, candidates: int) -> Tensor:
    if candidates == GREEDY:
        return scores.argmax(1)
    temperature, top_p, top_k = state.factors[1], state.factors[2], state.counts[:1]
    best, tokens = scores.topk(min(candidates, scores.shape[1]))
    shares = (best / temperature).masked_fill(best < best.index_select(1, top_k - 1), -torch.inf).softmax(1)
    beyond_top_p = shares.flip(1).cumsum(1).flip(1) <= 1 - top_p
    beyond_top_p[:, 0].fill_(False)
    winner = (shares.masked_fill(beyond_top_p, 0) / state.noise.gather(1, tokens)).argmax(1, keepdim=True)
    return tokens.gather(1, winner)[:, 0].masked_fill(~best[:, 0].isfinite(), UNDRAWABLE)


def append(chosen: Tensor, head: Head, state: State) -> None:
    tokens = torch.where(state.ended, state.counts[1], chosen)
    words = tokens.clamp_min(0)
    columns = state.past.add_(1).long()
    state.tokens.scatter_(1, columns[:, None], tokens[:, None])
    state.seen.scatter_(1, words[:, None], True)
    state.ended.logical_or_(state.is_eos.index_select(0, words))
    state.x[:, 0] = embed(words, columns - state.start, head)


def embed(tokens: Tensor, positions: Tensor, head: Head) -> Tensor:
    embedded = F.embedding(tokens, head.embeddings)
    return embedded if head.positions is None else embedded + F.embedding(positions, head.positions)
