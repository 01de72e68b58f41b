"""The attention of Hopper and Blackwell on a paged cache, from `csrc/paged`. It is built on its first use."""

import functools
from ctypes import c_int32, c_void_p
from dataclasses import replace
from typing import Any

from torch import Tensor

from gpt2block.core import fp8
from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import CudaUnit
from gpt2block.core.paged_cache import PagedCache, Scales
from gpt2block.core.spec import AttentionMetadata, Spec
from gpt2block.impls._architectures import BLACKWELL, HEAD_DIMS, HOPPER, head_macros
from gpt2block.impls._portable_cuda import CSRC
from gpt2block.native.abi import HeadsView, NestingArgs, PagedAttentionArgs, fields
from gpt2block.native.library import has_vector_strides, heads_view, with_vector_strides
from gpt2block.native.paged import paged_args
from gpt2block.native.stages import NativeStages, StageSource, arch_of


class AppendingPagedArgs(NestingArgs):
    _fields_ = (
        fields(PagedAttentionArgs, "paged")
        + fields(HeadsView, "new_k new_v")
        + fields(c_void_p, "past")
        + fields(c_int32, "splits")
    )


@functools.cache
def library(head_dim: int, group: int, in_fp8: bool) -> NativeStages:
    macros = (*head_macros(head_dim, group), f"GPT2_KV_FP8={int(in_fp8)}")
    return NativeStages({"attention": StageSource([CSRC / "paged/attention.cu"])}, macros)


def units(spec: Spec, kv_dtype: str | None) -> list[CudaUnit]:
    return library(spec.head_dim, spec.group, bool(kv_dtype)).units("attention", replace(spec, params={}))


def refusal(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """What the kernels need, and these queries and pools lack."""
    arch = arch_of(q.device)
    needs = {
        "Hopper or Blackwell": arch in (*HOPPER.archs, *BLACKWELL.archs),
        "Hopper for more than one token a row": arch in HOPPER.archs or q.shape[1] == 1,
        "bf16 or fp16": q.element_size() == 2,
        "a head size of 64 or 128": q.shape[3] in HEAD_DIMS,
        "contiguous heads that start on 16 bytes": has_vector_strides(k) and has_vector_strides(v),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def launch(args: Any, q: Tensor, k: Tensor) -> None:
    built = library(q.shape[3], q.shape[2] // k.shape[2], k.dtype is fp8.CODE)
    built.function("attention", q, "attend_in_pages")(args, q.device, None)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    causal: bool,
    scale: float,
    *,
    start: Tensor | None,
    length: Tensor,
    kv_scales: Scales | None = None,
    splits: int = 0,
) -> Tensor:
    if need := refusal(q, k, v):
        raise Unsupported(f"cuda's paged attention needs {need}. Use triton's.")
    with paged_args(q, k, v, pages, causal, scale, start, length, kv_scales) as (paged, out):
        launch(AppendingPagedArgs(paged, splits=splits), q, k)
    return out


def append_and_attend(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, cache: PagedCache, metadata: AttentionMetadata
) -> Tensor | None:
    if refusal(q, cache.k, cache.v):
        return None
    past, new = cache.past.contiguous(), [with_vector_strides(tensor) for tensor in (k, v)]
    given = q, cache.k, cache.v, cache.pages, causal, scale, metadata.start, metadata.length, cache.scales
    with paged_args(*given) as (paged, out):
        launch(AppendingPagedArgs(paged, *map(heads_view, new), past.data_ptr()), q, cache.k)
    return out
