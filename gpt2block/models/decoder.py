"""Greedy decoding of one text with a whole GPT-2, each step in a CUDA graph that needs nothing from the host."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.dense_cache import runs_triton
from gpt2block.core.errors import UsageError
from gpt2block.models.from_hf import from_hf
from gpt2block.models.whole_model import HFModel

STEPS_AT_ONCE = 16  # between two looks at the tokens


class Head(NamedTuple):
    words: Tensor  # (vocabulary, width): both the embeddings and the output layer
    positions: Tensor  # (at least capacity, width)
    norm_weight: Tensor
    norm_bias: Tensor
    eps: float


class State(NamedTuple):
    """A text in the making. It stays on the device, at fixed addresses."""

    tokens: Tensor  # (capacity,) int64
    past: Tensor  # (1,) int32: the position of the newest token
    x: Tensor  # (1, 1, width): that token's embedding


def advance(hidden: Tensor, head: Head, state: State) -> None:
    """Appends the token that follows from `hidden`, the last block's `(width,)` output for the newest token."""
    logits = F.linear(F.layer_norm(hidden, hidden.shape, head.norm_weight, head.norm_bias, head.eps), head.words)
    token = logits.argmax(0, keepdim=True)
    state.past.add_(1)
    position = state.past.clamp(max=len(state.tokens) - 1).long()
    state.tokens.index_copy_(0, position, token)
    torch.add(head.words.index_select(0, token), head.positions.index_select(0, position), out=state.x[0])


class Decoder:
    """For texts of up to `capacity` tokens, prompt included. `options` are those of `from_hf`."""

    def __init__(self, whole: HFModel, capacity: int, **options: Any) -> None:
        body = whole.transformer
        config = whole.config
        if not 2 <= capacity <= config.n_positions:
            raise UsageError(f"The model takes texts of 2 to {config.n_positions} tokens, not {capacity}.")
        self._blocks = [from_hf(block, **options) for block in body.h]
        self.stages = self._blocks[0].stages
        tensors = body.wte.weight, body.wpe.weight, body.ln_f.weight, body.ln_f.bias
        words, positions, norm_weight, norm_bias = (tensor.detach().contiguous() for tensor in tensors)
        self._head = Head(words, positions, norm_weight, norm_bias, body.ln_f.eps)
        shape = (1, config.n_head, capacity, config.n_embd // config.n_head)
        self._caches = [(words.new_empty(shape), words.new_empty(shape)) for _ in self._blocks]
        tokens = words.new_zeros(capacity, dtype=torch.int64)
        self._state = State(tokens, past=words.new_zeros(1, dtype=torch.int32), x=words.new_zeros(1, 1, config.n_embd))
        self._advance = advance
        if runs_triton(words.device):
            from gpt2block.models import decoder_kernels

            self._advance = decoder_kernels.advance
        self._graph: torch.cuda.CUDAGraph | None = None
        if words.is_cuda:
            self._step()  # builds the kernels, which a capture could not
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._step()
            self._on_host = torch.empty(capacity, dtype=torch.int64, pin_memory=True)

    def stream(self, prompt: Sequence[int], count: int) -> Iterator[list[int]]:
        """The next `count` tokens, a few at a time. The first comes alone."""
        first, end = len(prompt), len(prompt) + count
        tokens = self._state.tokens
        if not 0 < first < end <= len(tokens):
            raise UsageError(f"A prompt and its continuation take 1 token or more each, and {len(tokens)} in all.")
        self._prefill(torch.tensor(prompt, device=tokens.device))
        if self._graph is None:
            for position in range(first, end):
                if position > first:
                    self._step()
                yield [int(tokens[position])]
            return
        # The next steps are queued before the host waits for the last ones, so the card never waits for the host.
        fetched = self._fetch(first, first + 1)
        for position in range(first + 1, end, STEPS_AT_ONCE):
            steps = min(STEPS_AT_ONCE, end - position)
            for _ in range(steps):
                self._graph.replay()
            ready, fetched = fetched, self._fetch(position, position + steps)
            yield arrived(*ready)
        yield arrived(*fetched)

    def _prefill(self, prompt: Tensor) -> None:
        seq = len(prompt)
        past = self._state.past.zero_()
        x = (self._head.words[prompt] + self._head.positions[:seq])[None]
        for block, (k, v) in zip(self._blocks, self._caches, strict=True):
            x = block(x, kv=(k[:, :, :seq], v[:, :, :seq]), past=past)  # a cache that it fills needs no lengths
        past.fill_(seq - 1)
        self._advance(x[0, -1].clone(), self._head, self._state)  # aligned as a step's is, for the same kernel

    def _step(self) -> None:
        x = self._state.x
        for block, kv in zip(self._blocks, self._caches, strict=True):
            x = block(x, kv=kv, past=self._state.past)
        self._advance(x[0, 0], self._head, self._state)

    def _fetch(self, first: int, end: int) -> tuple[Tensor, torch.cuda.Event]:
        on_host = self._on_host[first:end].copy_(self._state.tokens[first:end], non_blocking=True)
        return on_host, torch.cuda.current_stream().record_event()


def arrived(tokens: Tensor, copied: torch.cuda.Event) -> list[int]:
    copied.synchronize()
    return tokens.tolist()
