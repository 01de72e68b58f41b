"""Keeps a model's decoders, with their caches and graphs, from one call to the next."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from gpt2block.core.block import Block
from gpt2block.core.errors import Unsupported
from gpt2block.models.generation.decoder import Decoder
from gpt2block.models.generation.request import Request
from gpt2block.models.generation.sampler import Head

MOST_DECODERS = 4
MOST_BYTES = 2 * 2**30
LEAST_CAPACITY = 64


class DecoderPool:
    def __init__(self) -> None:
        self._idle: dict[tuple[int, int], Decoder] = {}  # by batch and capacity, the longest unused first
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, blocks: Sequence[Block], head: Head, request: Request) -> Iterator[Decoder]:
        """No other thread has it meanwhile. After an error it is dropped."""
        capacity = min(max(1 << (request.max_length - 1).bit_length(), LEAST_CAPACITY), head.most_positions)
        size = len(request.prompt), capacity
        with self._lock:
            self._idle = {size: decoder for size, decoder in self._idle.items() if decoder.serves(blocks, head)}
            decoder = self._idle.pop(size, None)
        try:
            decoder = decoder or Decoder(blocks, head, *size)
        except torch.OutOfMemoryError:
            self._idle = {}
            raise Unsupported(f"The card has no room for a cache of {size[0]} × {capacity} tokens.") from None
        try:
            yield decoder
        finally:
            if head.words.is_cuda:  # steps may have run ahead, and the next call may come on another stream
                torch.cuda.current_stream().synchronize()
        if decoder.nbytes <= MOST_BYTES:
            self._keep(size, decoder)

    def _keep(self, size: tuple[int, int], decoder: Decoder) -> None:
        with self._lock:
            self._idle[size] = decoder
            while len(self._idle) > MOST_DECODERS or sum(kept.nbytes for kept in self._idle.values()) > MOST_BYTES:
                del self._idle[next(iter(self._idle))]
