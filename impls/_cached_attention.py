"""The attention of Hopper and Blackwell on a cache, which it reads and appends to: a dense one in one launch."""

from ctypes import Structure, c_void_p
from typing import Any, TypeGuard

from torch import Tensor

from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.kv_cache import KVCache
from gpt2block.core.paged_cache import PagedCache
from gpt2block.core.spec import AttentionMetadata
from gpt2block.impls._paged_attention import append_and_attend
from gpt2block.native.abi import AttentionArgs, HeadsView, NestingArgs, fields
from gpt2block.native.library import has_vector_strides
from gpt2block.native.stages import NativeStages, attention_args

Place = tuple[int, tuple[int, ...]]  # a tensor's address and strides


class CacheArgs(Structure):
    _fields_ = fields(HeadsView, "k v") + fields(c_void_p, "past")


class CachedAttentionArgs(NestingArgs):
    _fields_ = fields(AttentionArgs, "attention") + fields(CacheArgs, "cache")


def works_in_place(cache: KVCache | None) -> TypeGuard[DenseCache]:
    return type(cache) is DenseCache and has_vector_strides(cache.k) and has_vector_strides(cache.v)


def place_of(tensor: Tensor) -> Place:
    return tensor.data_ptr(), tensor.stride()


def cache_args(k: Place, v: Place, past: int | None) -> CacheArgs:
    views = (HeadsView(address, batch, position, head) for address, (batch, head, position, _) in (k, v))
    return CacheArgs(*views, past)


def attend_and_append(
    stages: NativeStages,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    metadata: AttentionMetadata,
    **options: Any,
) -> Tensor | None:
    cache = metadata.cache
    if isinstance(cache, PagedCache):
        return append_and_attend(q, k, v, causal, scale, cache, metadata)
    if not works_in_place(cache):
        return None
    past = cache.past.contiguous()
    with attention_args(q, k, v, causal, scale, metadata.start, metadata.length) as (own, out):
        own.keys = cache.capacity
        args: Any = CachedAttentionArgs(own, cache_args(place_of(cache.k), place_of(cache.v), past.data_ptr()))
        stages.function("attention", q, "cached_attention", **options)(args, q.device, None)
    return out
