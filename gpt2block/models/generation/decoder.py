"""Decodes a batch of texts. On a GPU the prefill and each step are CUDA graphs that need nothing from the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpt2block.core.block import Block
from gpt2block.core.dense_cache import DenseCache, runs_triton
from gpt2block.models.generation import sampler
from gpt2block.models.generation.graphs import CAPTURING, Graphs
from gpt2block.models.generation.request import Request
from gpt2block.models.generation.sampler import Head, State

STEPS_AT_ONCE = 8  # between two looks at the tokens
BUCKET = 32  # a prompt is padded on the right to a multiple of this, so that similar lengths share a graph
MOST_CAPTURED = 4096  # tokens of a prefill. A longer one keeps the card busy without a graph


class Shape(NamedTuple):
    """What a graph cannot read from the device."""

    seq: int  # 1 for a step
    is_padded: bool
    candidates: int


class Decoder:
    """For `batch` texts of up to `capacity` tokens, prompts included, on the blocks' weights as they are now."""

    def __init__(self, blocks: Sequence[Block], head: Head, batch: int, capacity: int) -> None:
        """Raises Unsupported if the blocks take no cache, or no single token."""
        self._blocks, self._head = blocks, head
        self._plans = [block.plan for block in blocks]  # the graphs point into them
        self._runs_files = any(span.from_file for plan in self._plans for span in plan.spans)
        with torch.inference_mode(False):  # or only calls in that mode could write to them
            self._state = State.allocate(head, batch, capacity)
            self._caches = [DenseCache.allocate(head.words, batch, capacity, plan.spec) for plan in self._plans]
            self._on_host = torch.empty(capacity, batch, dtype=torch.int64, device="cpu", pin_memory=head.words.is_cuda)
        self._run_blocks(self._state.x, capacity, is_padded=True, count=1)
        self._graphs = Graphs(blocks) if head.words.is_cuda else None
        self._advance: Callable[[Tensor, Head, State, int], None] = sampler.advance
        if runs_triton(head.words.device):
            from gpt2block.models.generation import sampler_kernels

            self._advance = sampler_kernels.advance

    @property
    def nbytes(self) -> int:
        return sum(cache.k.nbytes + cache.v.nbytes for cache in self._caches) + sum(t.nbytes for t in self._state)

    @property
    def lacks_graphs(self) -> bool:
        """Whether a kernel has turned out to be one that cannot be captured."""
        return self._head.words.is_cuda and not self._graphs

    def serves(self, blocks: Sequence[Block], head: Head) -> bool:
        return [block.plan for block in blocks] == self._plans and identity(head) == identity(self._head)

    def begin(self, request: Request) -> None:
        """Queues the prefill. Raises Unsupported if the blocks do not take the prompt."""
        self._state.begin(request)
        bucket = BUCKET if self._graphs else 1
        seq = min(-(-request.prompt.shape[1] // bucket) * bucket, self._state.tokens.shape[1])
        self._run(request, seq, functools.partial(self._prefill, seq))

    def stream(self, request: Request) -> Iterator[Tensor]:
        """After `begin`: the new `(batch,)` tokens of each column, on the host, until every row has ended."""
        ended = [False] * len(request.prompt)
        for columns in self._chunks(request):
            for column, tokens in zip(columns, columns.tolist(), strict=True):
                if sampler.UNDRAWABLE in tokens:
                    raise RuntimeError("No token can be sampled: a row's probabilities hold inf or nan.")
                yield column
                ended = [done or token in request.eos for done, token in zip(ended, tokens, strict=True)]
                if all(ended):
                    return

    def texts(self, length: int) -> Tensor:
        return self._state.tokens[:, :length].clone(memory_format=torch.contiguous_format)

    def keys_and_values(self, length: int) -> list[tuple[Tensor, Tensor]]:
        """Views of each block's cache, which the next call overwrites."""
        return [(cache.k[:, :, :length], cache.v[:, :, :length]) for cache in self._caches]

    def _chunks(self, request: Request) -> Iterator[Tensor]:
        """A graph's next steps are queued before the host waits for the last ones, so the card never stands idle."""
        first = request.prompt.shape[1]
        fetched = self._fetch(first, first + 1)
        column = first + 1
        while column < request.max_length:
            runs_ahead = self._graphs is not None
            if not runs_ahead:
                yield fetched()
            end = min(column + (STEPS_AT_ONCE if runs_ahead else 1), request.max_length)
            for _ in range(column, end):
                self._run(request, 1, functools.partial(self._step, end))
            ready, fetched, column = fetched, self._fetch(column, end), end
            if runs_ahead:
                yield ready()
        yield fetched()

    def _fetch(self, first: int, end: int) -> Callable[[], Tensor]:
        """Starts copying these columns to the host. What it gives waits for them."""
        tokens = self._state.tokens
        on_host = self._on_host[first:end].copy_(tokens[:, first:end].T, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

        def arrived() -> Tensor:
            if copied:
                copied.synchronize()
            return on_host.clone()  # a streamer may keep them

        return arrived

    def _run(self, request: Request, seq: int, work: Callable[[Shape], None]) -> None:
        state = self._state
        if request.sampling.is_random:
            with CAPTURING:
                state.noise.exponential_()
        shape = Shape(seq, request.start is not None, sampler.candidates_for(request.sampling, len(state.is_eos)))
        fits = seq == 1 or seq * len(state.x) <= MOST_CAPTURED
        if self._graphs and fits and self._runs_files and shape not in self._graphs:
            self._probe(self._graphs, shape)
        if self._graphs and fits:
            return self._graphs.run(shape, functools.partial(work, shape))
        work(shape)

    def _probe(self, graphs: Graphs, shape: Shape) -> None:
        """The work that follows overwrites what this leaves in the cache."""
        state = self._state
        x = self._embedded_prompt(shape.seq) if shape.seq > 1 else state.x
        keys = shape.seq if shape.seq > 1 else state.tokens.shape[1]
        if not graphs.can_capture(lambda x: self._run_blocks(x, keys, shape.is_padded, count=1), x):
            torch.cuda.current_stream().synchronize()
            self._graphs = None

    def _prefill(self, seq: int, shape: Shape) -> None:
        """The prompt fills the part of the cache that the blocks are shown, so their attention needs no lengths."""
        x = self._run_blocks(self._embedded_prompt(seq), seq, shape.is_padded)
        newest = self._state.past.long().view(-1, 1, 1).expand(-1, 1, x.shape[2])
        self._advance(x.gather(1, newest)[:, 0], self._head, self._state, shape.candidates)

    def _step(self, end: int, shape: Shape) -> None:
        """PyTorch's attention reads all the cache that it is shown. A graph or a user's kernel gets one size only."""
        x = self._state.x
        keys = self._state.tokens.shape[1] if x.is_cuda or self._runs_files else end
        x = self._run_blocks(x, keys, shape.is_padded)
        self._advance(x[:, 0], self._head, self._state, shape.candidates)

    def _embedded_prompt(self, seq: int) -> Tensor:
        return sampler.embed(self._state.tokens[:, :seq], self._prompt_positions(seq), self._head)

    def _prompt_positions(self, seq: int) -> Tensor:
        start = self._state.start
        return (torch.arange(seq, dtype=start.dtype, device=start.device) - start[:, None]).clamp_min_(0)

    def _run_blocks(self, x: Tensor, keys: int, is_padded: bool, count: int | None = None) -> Tensor:
        """The first `count`, or all."""
        state, seq = self._state, x.shape[1]
        past = state.past if seq == 1 else self._caches[0].past  # which stays zero
        padding = {"start": state.start} if is_padded else {}
        if is_padded and self._plans[0].spec.family.takes_positions:
            padding["positions"] = (past - state.start)[:, None] if seq == 1 else self._prompt_positions(seq)
        for block, cache in zip(self._blocks[:count], self._caches, strict=False):
            x = block(x, kv=(cache.k[:, :, :keys], cache.v[:, :, :keys]), past=past, **padding)
        return x


def identity(head: Head) -> list[object]:
    """A graph reads the head in place."""
    return [(part.data_ptr(), part.shape, part.dtype) if isinstance(part, Tensor) else part for part in head]
