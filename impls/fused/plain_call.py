"""The whole block on a `(batch, seq, width)` tensor, in as little Python as will do.

Without a CUDA graph, the host needs nearly as long for a call as the card does. The launches are two thirds of that.
"""

import functools
from collections.abc import Callable
from ctypes import c_void_p

import torch
from torch import Tensor

from gpt2block.core.spec import AttentionMetadata, ForwardContext, SpanFn
from gpt2block.impls._cached_attention import Place, cache_args, place_of, works_in_place
from gpt2block.impls.fused.abi import BlockArgs
from gpt2block.native import torch_private
from gpt2block.native.library import ALIGNMENT, CFunction, contiguous, dense, pointers

SHAPES_REMEMBERED = 64
UNMASKED = AttentionMetadata()
Counts = tuple[int | None, ...]  # the addresses of start, length, past and positions
Cache = tuple[Place, Place, int]  # keys, values and capacity


def plain_call(function: CFunction, settings: BlockArgs, like: Tensor) -> Callable[..., Tensor]:
    """`settings` has what does not depend on the input. The call needs the device of `like` to be the current one."""
    launch = function.library.block_on
    launch.argtypes = [c_void_p] * 5
    dtype, device = like.dtype, like.get_device()
    empty, current_stream = torch_private.empty_strided, torch_private.current_stream
    allocate, free = torch_private.allocate, torch_private.free

    @functools.lru_cache(SHAPES_REMEMBERED)
    def prepared(
        shape: torch.Size, counts: Counts | None, cache: Cache | None
    ) -> tuple[bytes, int, tuple[int, ...], tuple[int, ...]]:
        args = BlockArgs.from_buffer_copy(settings)
        args.batch, args.seq, width = shape
        args.start, args.length, past, args.positions = counts or (None,) * 4
        if cache:
            k, v, args.capacity = cache
            args.cache = cache_args(k, v, past)
        return bytes(args), function.workspace_bytes(args), tuple(shape), (args.seq * width, width, 1)

    def call(x: Tensor, counts: Counts | None = None, cache: Cache | None = None) -> Tensor:
        if (address := x.data_ptr()) % ALIGNMENT or not x.is_contiguous():
            return call(dense(x), counts, cache)
        args, workspace_bytes, sizes, strides = prepared(x.shape, counts, cache)
        out = empty(sizes, strides, dtype)
        stream = current_stream(device)
        workspace = allocate(workspace_bytes, stream)
        try:
            if status := launch(args, address, out.data_ptr(), workspace, stream):
                function.check(status)
        finally:
            free(workspace)
        return out

    return call


def run_whole(call: Callable[..., Tensor], in_parts: SpanFn) -> SpanFn:
    """A `plain_call` as a span, with padding, positions and a cache. It passes plain values, by which the call
    remembers its arguments. A cache that the kernels cannot work on in place goes to `in_parts`."""

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        batch, seq, metadata, positions = context
        cache, start, length = metadata or UNMASKED
        place, past = None, None
        if works_in_place(cache):
            place, past = (place_of(cache.k), place_of(cache.v), cache.capacity), cache.past
        elif cache is not None:
            return in_parts(value, residual, context)
        counts = contiguous(start, length, past, positions)
        out = call(value.reshape(batch, seq, -1), tuple(pointers(counts)), place).flatten(0, 1)
        return out, out

    return run
