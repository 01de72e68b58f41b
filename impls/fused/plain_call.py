"""The whole block on a `(batch, seq, width)` tensor, in as little Python as will do.

Without a CUDA graph, the host needs nearly as long for a call as the card does. The launches are two thirds of that.
"""

import functools
from collections.abc import Callable
from ctypes import c_void_p

import torch
from torch import Tensor

from gpt2block.impls.fused.abi import BlockArgs
from gpt2block.native.library import Entry, dense

SHAPES_REMEMBERED = 64


def plain_call(function: Entry, settings: BlockArgs, dtype: torch.dtype, device: int) -> Callable[[Tensor], Tensor]:
    """`settings` has what does not depend on the input. The call needs `device` to be the current one."""
    launch = function.library.block_on
    launch.argtypes = [c_void_p] * 5
    # As in Inductor's code: it takes half the time of torch.empty.
    empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    current_stream = torch._C._cuda_getCurrentRawStream
    allocate, free = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete

    @functools.lru_cache(SHAPES_REMEMBERED)
    def prepared(shape: torch.Size) -> tuple[bytes, int, tuple[int, ...], tuple[int, ...]]:
        args = BlockArgs.from_buffer_copy(settings)
        args.batch, args.seq, width = shape
        return bytes(args), function.workspace_bytes(args), tuple(shape), (args.seq * width, width, 1)

    def call(x: Tensor) -> Tensor:
        x, (args, workspace_bytes, sizes, strides) = dense(x), prepared(x.shape)
        out, stream = empty(sizes, strides, dtype), current_stream(device)
        workspace = allocate(workspace_bytes, stream)
        try:
            if status := launch(args, x.data_ptr(), out.data_ptr(), workspace, stream):
                raise function.error(status)
        finally:
            free(workspace)
        return out

    return call
