"""The whole block on a `(batch, seq, width)` tensor, in as little Python as will do.

Without a CUDA graph, the host needs nearly as long for a call as the card does. The launches are two thirds of that.
"""

import functools
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.spec import AttentionMetadata
from gpt2block.impls._cached_attention import Place, cache_args, place_of
from gpt2block.impls.fused.abi import BlockArgs
from gpt2block.native import torch_private
from gpt2block.native.library import ALIGNMENT, CFunction, dense, pointers

SHAPES_REMEMBERED = 64
Counts = tuple[int | None, ...]  # the addresses of start, length and past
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
        args.start, args.length, past = counts or (None, None, None)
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


def call_with(metadata: AttentionMetadata, call: Callable[..., Tensor], x: Tensor) -> Tensor:
    """A `plain_call` with padding, or with a cache that the kernels work on in place. It passes plain values, by which
    the call remembers its arguments."""
    cache: Any = metadata.cache
    counts = metadata.start, metadata.length, cache and cache.past
    contiguous = [None if tensor is None else tensor.contiguous() for tensor in counts]
    return call(x, tuple(pointers(contiguous)), cache and (place_of(cache.k), place_of(cache.v), cache.capacity))
