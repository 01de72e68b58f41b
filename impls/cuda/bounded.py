"""Hopper's attention has no bounds, so padding and caches go to `cuda_mma`'s kernel, which is built on first use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpt2block.impls import cuda_mma


def with_bounds(hopper: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        scale: float,
        *,
        start: Tensor | None = None,
        length: Tensor | None = None,
        matmul: str | None = None,
        **tunables: Any,  # of the Hopper kernel
    ) -> Tensor:
        if start is None and length is None and k.shape[1] == q.shape[1]:
            return hopper(q, k, v, causal, scale, matmul=matmul, **tunables)
        return cuda_mma.attention(q, k, v, causal, scale, start=start, length=length, matmul=matmul)

    return attention
