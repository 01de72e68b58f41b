"""Calls a `paged_attention` in the `extern "C"` form."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.family import PAGED
from gpt2block.core.paged_cache import Scales
from gpt2block.native import abi
from gpt2block.native.library import heads_view
from gpt2block.native.stages import NativeStages, attention_args


@contextmanager
def paged_args(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    causal: bool,
    scale: float,
    start: Tensor | None,
    length: Tensor | None,
    kv_scales: Scales | None,
) -> Iterator[tuple[abi.PagedAttentionArgs, Tensor]]:
    """As `attention_args`. The pools stay where they lie."""
    if k.stride(3) != 1 or v.stride(3) != 1:
        raise Unsupported("A CUDA kernel needs each head of a paged cache to be contiguous. Use attention=triton.")
    pages = pages if pages.stride(1) == 1 else pages.contiguous()
    with attention_args(q, q, q, causal, scale, start, length) as (own, out):
        own.k, own.v = heads_view(k), heads_view(v)
        own.keys = pages.shape[1] * k.shape[1]
        args = abi.PagedAttentionArgs(own, pages.data_ptr(), pages.stride(0), *k.shape[:3], bool(kv_scales))
        args.k_scale, args.v_scale = (
            abi.KvScale(each.data_ptr()) if isinstance(each, Tensor) else abi.KvScale(None, each)
            for each in kv_scales or (1, 1)
        )
        yield args, out


def paged_attention(
    stages: NativeStages,
    q: Tensor,
    *given: Any,
    start: Tensor | None,
    length: Tensor,
    kv_scales: Scales | None,
    **options: Any,
) -> Tensor:
    """A user's, from the library of their attention."""
    k, v, pages, causal, scale = given
    options.pop("spec", None)
    with paged_args(q, k, v, pages, causal, scale, start, length, kv_scales) as (args, out):
        stages.function("attention", q, PAGED, **options)(args, q.device, None)  # type: ignore[arg-type]
    return out
