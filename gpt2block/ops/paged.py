"""Attention over a paged cache that already holds the queries' own tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.masking import check_counts
from gpt2block.core.paged_cache import check_pools, check_table, checked_scales
from gpt2block.ops.definition import Operator, require_dims

MOST_SPLITS = 1024
LARGEST_HEAD = 256


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    length: Tensor,
    causal: bool = True,
    scale: float | None = None,
    start: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    splits: int = 0,
) -> tuple[Tensor]:
    require_dims("q", q, "batch, seq, heads, head_dim")
    require_dims("k", k, "pages, page_size, kv_heads, head_dim")
    (_, seq, heads, head_dim), kv_heads = q.shape, k.shape[2]
    if not kv_heads or heads % kv_heads:
        raise UsageError(f"The {heads} query heads must be a multiple of the {kv_heads} KV heads.")
    if head_dim > LARGEST_HEAD:
        raise Unsupported(f"paged_attention takes a head size up to {LARGEST_HEAD}, not {head_dim}.")
    check_pools(k, v, q, kv_heads, head_dim)
    check_table(pages, q)
    check_counts("length", length, q)
    check_counts("start", start, q)
    checked_scales(None if k_scale is None and v_scale is None else (k_scale, v_scale), k)
    if seq > pages.shape[1] * k.shape[1]:
        raise UsageError(f"A row of the table has {pages.shape[1] * k.shape[1]} positions, too few for {seq} queries.")
    if not 0 <= splits <= MOST_SPLITS or not (scale is None or scale > 0):
        raise UsageError(f"splits is from 0 to {MOST_SPLITS} and scale is above 0, and these are {splits} and {scale}.")
    return (q,)


def paged_attention(
    kernel: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    length: Tensor,
    causal: bool = True,
    scale: float | None = None,
    start: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    splits: int = 0,
) -> Tensor:
    scales = None if k_scale is None else (k_scale, v_scale)
    return kernel(
        q, k, v, pages, causal, scale or q.shape[3] ** -0.5, start=start, length=length, kv_scales=scales, splits=splits
    )


def kernel_of(impl: str, device: torch.device) -> Callable[..., Tensor]:
    if impl == "triton":
        from gpt2block.impls.triton import paged

        return paged.paged_attention
    from gpt2block.impls import _paged_attention

    return _paged_attention.paged_attention


OPERATOR = Operator(
    "(Tensor q, Tensor k, Tensor v, Tensor pages, Tensor length, bool causal=True, float? scale=None, "
    "Tensor? start=None, Tensor? k_scale=None, Tensor? v_scale=None, int splits=0) -> Tensor",
    check,
    paged_attention,
    kernel_of,
)
