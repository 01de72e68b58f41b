"""One new token a row, through the whole block in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.spec import AttentionMetadata, ForwardContext, Spec
from gpt2block.impls._cached_attention import works_in_place
from gpt2block.impls.fused.abi import CacheView, DecodeArgs
from gpt2block.native.library import CFunction, contiguous, dense, pointers

MOST_ROWS = 64  # the kernel multiplies eight rows at a time, so many rows are work for the GEMMs


def covers(context: ForwardContext) -> bool:
    """Whether this is one token behind a cache that the kernel can work on in place."""
    cache = context.metadata.cache if context.metadata else None
    if context.seq != 1 or context.batch > MOST_ROWS or not works_in_place(cache):
        return False
    return all(tensor.stride(2) == tensor.shape[3] for tensor in (cache.k, cache.v))


def step(function: CFunction, packed: Sequence[Tensor], spec: Spec, x: Tensor, metadata: AttentionMetadata) -> Tensor:
    """`packed` has the weights of qkv, proj and the MLP."""
    cache = metadata.cache
    assert isinstance(cache, DenseCache)
    counts = contiguous(cache.past, metadata.start, metadata.length)
    x = dense(x)
    out = torch.empty_like(x)
    args = DecodeArgs(
        width=spec.width,
        heads=spec.heads,
        inner=spec.inner,
        eps=spec.eps,
        scale=spec.scale,
        x=x.data_ptr(),
        out=out.data_ptr(),
        k=CacheView(cache.k.data_ptr(), *cache.k.stride()[:2]),
        v=CacheView(cache.v.data_ptr(), *cache.v.stride()[:2]),
        batch=x.shape[0],
        capacity=cache.capacity,
    )
    args.qkv, args.proj, args.mlp = pointers(packed)
    args.past, args.start, args.length = pointers(counts)
    function(args, x.device, None)
    return out
