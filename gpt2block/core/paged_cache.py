"""The paged KV cache, as serving engines keep it: two pools of pages, and a table of each row's pages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gpt2block.core import fp8
from gpt2block.core.dense_cache import runs_triton
from gpt2block.core.errors import UsageError
from gpt2block.core.family import Hyperparameters
from gpt2block.core.masking import attend, check_counts, described, is_like
from gpt2block.core.spec import AttentionMetadata

Scales = tuple[float | Tensor, ...]  # of the keys and of the values in FP8, and otherwise empty


@dataclass
class PagedCache:
    """Position p of row b is slot `p % page_size` of page `pages[b, p // page_size]`."""

    layout: ClassVar[str] = "paged"
    keywords: ClassVar[tuple[str, ...]] = ("kv", "past", "pages", "kv_scales")
    k: Tensor  # (pages, page_size, kv_heads, head_dim)
    v: Tensor
    past: Tensor
    pages: Tensor
    dtype: torch.dtype  # of the block
    scales: Scales = ()

    @classmethod
    def allocate(
        cls,
        like: Tensor,
        batch: int,
        capacity: int,
        hparams: Hyperparameters,
        page_size: int = 16,
        kv_dtype: str | None = None,
    ) -> Self:
        """With a shuffled table. No row has the first page or the last, which hold NaN."""
        used = batch * math.ceil(capacity / page_size)
        shape = used + 2, page_size, hparams.kv_heads, hparams.head_dim
        k, v = (like.new_zeros(shape, dtype=fp8.CODE if kv_dtype else None) for _ in "kv")
        for pool in (k, v):
            pool[0] = pool[-1] = torch.nan
        order = torch.randperm(used, generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu")
        pages, past = (1 + order).view(batch, -1).to(like.device), like.new_zeros(batch, dtype=torch.int32)
        scales = tuple(like.new_ones(1, dtype=torch.float32) for _ in "kv") if kv_dtype else ()
        return cls(k, v, past, pages, like.dtype, scales)

    @classmethod
    def from_arguments(cls, x: Tensor, hparams: Hyperparameters, **arguments: Any) -> Self:
        kv, past, pages, scales = map(arguments.get, cls.keywords)
        if kv is None or past is None or pages is None:
            raise UsageError("A paged cache takes kv=, past= and pages=, and in FP8 kv_scales= too. Pass all of those.")
        if not isinstance(kv, tuple | list) or len(kv) != 2:
            raise UsageError(f"kv= takes a pair of tensors, and got {described(kv)}. Pass kv=(k, v).")
        check_counts("past", past, x)
        check_pools(kv[0], kv[1], x, hparams.kv_heads, hparams.head_dim)
        check_table(pages, x)
        return cls(kv[0], kv[1], past, pages, x.dtype, checked_scales(scales, kv[0]))

    def arguments(self) -> dict[str, Any]:
        return {"kv": (self.k, self.v), "past": self.past, "pages": self.pages, "kv_scales": self.scales or None}

    @property
    def capacity(self) -> int:
        return self.pages.shape[1] * self.k.shape[1]

    def append(self, k: Tensor, v: Tensor, launch: Callable[..., None] | None = None) -> tuple[Tensor, Tensor]:
        """A row also overflows if a new token's page lies outside the pool."""
        new, pools = self._stored(k, v), [as_bits(pool) for pool in (self.k, self.v)]
        if launch or runs_triton(k.device):
            from gpt2block.core.append_kernel import append, launch_on_gpu

            by_head = pools[0].transpose(1, 2), pools[1].transpose(1, 2)
            return append(new[0], new[1], by_head, self.past, launch or launch_on_gpu, self.pages)
        seq, (page_count, page_size) = k.shape[1], self.k.shape[:2]
        overflows = (self.past < 0) | (self.past > self.capacity - seq)
        positions = self.past.masked_fill(overflows, 0)[:, None] + torch.arange(seq, device=k.device)
        pages = self.pages.gather(1, positions // page_size)
        overflows |= ((pages < 0) | (pages >= page_count)).any(1)
        for pool, tokens in zip(pools, new, strict=True) if not k.is_meta else ():
            pool[pages[~overflows], positions[~overflows] % page_size] = tokens[~overflows]
        return (self.past + seq).masked_fill(overflows, 0), overflows

    def gather(self) -> tuple[Tensor, Tensor]:
        """A dequantised copy. A page outside the pool reads as NaN."""
        inside = self.pages.clamp(0, len(self.k) - 1)
        outside = (inside != self.pages)[:, :, None, None, None]
        copies = [as_bits(pool)[inside].view(pool.dtype) for pool in (self.k, self.v)]
        if self.scales:
            copies = [(codes.float() * scale).to(self.dtype) for codes, scale in zip(copies, self.scales, strict=True)]
        k, v = (copy.masked_fill_(outside, torch.nan).flatten(1, 2) for copy in copies)
        return k, v

    def scatter(self, k: Tensor, v: Tensor) -> None:
        for pool, tokens in zip((self.k, self.v), self._stored(k, v), strict=True):
            as_bits(pool)[self.pages] = tokens.unflatten(1, (-1, pool.shape[1]))

    def _stored(self, k: Tensor, v: Tensor) -> list[Tensor]:
        if not self.scales:
            return [k, v]
        return [as_bits(fp8.saturated_codes(tokens, scale)) for tokens, scale in zip((k, v), self.scales, strict=True)]


def as_bits(pool: Tensor) -> Tensor:
    """FP8 as bytes, which every card and every operator can move."""
    return pool.view(torch.uint8) if pool.dtype is fp8.CODE else pool


def check_pools(k: object, v: object, like: Tensor, kv_heads: int, head_dim: int) -> None:
    page_count, page_size = k.shape[:2] if isinstance(k, Tensor) and k.dim() == 4 else (None, None)
    dtype = fp8.CODE if getattr(k, "dtype", None) is fp8.CODE and like.element_size() == 2 else like.dtype
    if not all(is_like(pool, (page_count, page_size, kv_heads, head_dim), dtype, like.device) for pool in (k, v)):
        types = f"{like.dtype} or {fp8.CODE}" if like.element_size() == 2 else like.dtype
        raise UsageError(
            f"With pages=, the keys and values are two alike (pages, page_size, {kv_heads}, {head_dim}) tensors of "
            f"{types} on {like.device}, and these are {described(k)} and {described(v)}."
        )
    if not page_count or not page_size or page_size & (page_size - 1):
        raise UsageError(
            f"The pool has {page_count} pages of {page_size}. It needs pages whose size is a power of two."
        )


def check_table(pages: object, like: Tensor) -> None:
    most = pages.shape[1] if isinstance(pages, Tensor) and pages.dim() == 2 else None
    if not most or not is_like(pages, (like.shape[0], most), torch.int32, like.device):
        raise UsageError(
            f"pages= takes a ({like.shape[0]}, most pages) torch.int32 tensor on {like.device}, "
            f"and got {described(pages)}."
        )


def checked_scales(scales: Any, pool: Tensor) -> Scales:
    def is_scale(scale: object) -> bool:
        if isinstance(scale, Tensor):
            return scale.shape in ((), (1,)) and scale.dtype is torch.float32 and scale.device == pool.device
        return isinstance(scale, int | float) and 0 < scale < math.inf

    if pool.dtype is not fp8.CODE:
        if scales is not None:
            raise UsageError(f"kv_scales= is for a {fp8.CODE} cache, and this one is {pool.dtype}. Leave it out.")
        return ()
    if not (isinstance(scales, tuple | list) and len(scales) == 2 and all(map(is_scale, scales))):
        raise UsageError(
            "An FP8 cache takes kv_scales=(k_scale, v_scale): each a number above 0, or a torch.float32 tensor with "
            f"one element on {pool.device}. If it is not calibrated, pass (1.0, 1.0)."
        )
    return tuple(scales)


def attend_in_pages(
    kernel: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    metadata: AttentionMetadata,
) -> Tensor:
    """As `attend`, on a `paged_attention` function, which reads the metadata's paged cache where it lies."""
    cache: Any = metadata.cache

    def in_pages(q: Tensor, _k: Tensor, _v: Tensor, causal: bool, scale: float, **lengths: Tensor | None) -> Tensor:
        return kernel(q, cache.k, cache.v, cache.pages, causal, scale, **lengths, kv_scales=cache.scales or None)

    return attend(in_pages, q, k, v, causal, scale, metadata, gathers=False)
