"""The Triton kernels of the attention stage when there is a cache: the one that writes it, and the bounded variant."""

from typing import Any

import torch

from gpt2block import catalog
from gpt2block.contract import Shape, Spec, Unsupported, torch_dtype
from gpt2block.own.files import KernelFile
from gpt2block.steps import declared, declares_bounds

OLDEST_TRITON = 80  # before it, PyTorch writes the cache


def cached_attention(name: str, spec: Spec, shape: Shape, context: int) -> list[Any]:
    """Needs no GPU. Raises Unsupported for a Python file or a whole block that cannot take a cache."""
    from gpt2block import cache_kernel
    from gpt2block.impls.triton.launch import cross_compile, launch

    if isinstance(name, KernelFile) and name.whole:
        raise Unsupported(f"{name} runs the whole block, which is given no cache. Build it with context=0.")
    module = catalog.load(name)
    compiles = hasattr(module, "compiled_kernels") and bool(module.compiled_kernels("attention", spec, *shape))
    kernel = None
    if compiles:
        kernel = module.attention if hasattr(module, "attention") else catalog.load(module.FALLBACK).attention
        if not declares_bounds(kernel):
            raise Unsupported(f"{name} takes no bounds. Add the keywords start and length, or build it with context=0.")
    mixed = torch.empty(*shape, 3, spec.heads, spec.head_dim, dtype=torch_dtype(spec.dtype), device="meta")
    (q, k, v), cache = mixed.unbind(2), mixed.new_empty(shape.batch, spec.heads, context + shape.seq, spec.head_dim)
    past, keys = mixed.new_empty(shape.batch, dtype=torch.int32), cache.transpose(1, 2)
    with cross_compile(spec) as kernels:
        if (compiles or hasattr(module, "units")) and (spec.arch or 0) >= OLDEST_TRITON:
            cache_kernel.append(k, v, (cache, cache), past, launch)
        if kernel:
            kernel(
                q, keys, keys, spec.causal, spec.scale, start=None, length=past, **declared(kernel, "attention", spec)
            )
    return kernels
