"""Paged caches in the layouts of serving engines, made from dense ones."""

import math

import torch

from gpt2block.core import fp8

LAYOUTS = {  # from the pages, the page size, the KV heads and the head size to what a block takes
    "vllm-nhd": lambda new, n, p, h, d: new(n, p, h, 2 * d).chunk(2, -1),
    "vllm-hnd": lambda new, n, p, h, d: new(n, h, p, 2 * d).transpose(1, 2).chunk(2, -1),
    "older-vllm": lambda new, n, p, h, d: new(2, n, p, h, d).unbind(0),
    "sglang": lambda new, n, p, h, d: tuple(new(n * p, h, d).unflatten(0, (n, p)) for _ in "kv"),
    "flashinfer-nhd": lambda new, n, p, h, d: new(n, 2, p, h, d).unbind(1),
    "flashinfer-hnd": lambda new, n, p, h, d: new(n, 2, h, p, d).transpose(2, 3).unbind(1),
    "misaligned": lambda new, n, p, h, d: new(2, n, p, h, d + 1)[..., 1:].unbind(0),
}
SCALES = 0.25, 0.0625
JUNK = -7, 2**31 - 1  # in entries of the table that no valid key or new token needs


def paged(kv, needed, page_size, layout="older-vllm", in_fp8=False, seed=0):
    """`kv` is dense, in whole pages, and `needed` has each row's range of positions. Gives the pools and the table."""
    batch, heads, capacity, head_dim = kv[0].shape
    count, device = batch * capacity // page_size, kv[0].device
    order = torch.randperm(count + 3, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
    table = order[:count].view(batch, -1).to(device)

    def new(*shape):
        return torch.full(shape, torch.nan, device=device).to(fp8.CODE if in_fp8 else kv[0].dtype)

    pools = LAYOUTS[layout](new, count + 3, page_size, heads, head_dim)
    for pool, dense, scale in zip(pools, kv, SCALES, strict=True):
        tokens = dense.transpose(1, 2).unflatten(1, (-1, page_size))
        bits(pool)[table] = bits(fp8.saturated_codes(tokens, scale) if in_fp8 else tokens)
    for row, positions in enumerate(needed):
        table[row, : positions.start // page_size] = JUNK[0]
        table[row, math.ceil(positions.stop / page_size) :] = JUNK[1]
    return pools, table


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def dense_cache(case, kv_heads, head_dim, past, start, capacity, in_fp8=False):
    """NaN wherever a row has no valid key. In FP8, it has the dequantised values."""
    kv = [case.normal(len(past), kv_heads, capacity, head_dim, seed=seed) for seed in (1, 2)]
    for tensor in kv:
        for row, (first, filled) in enumerate(zip(start, past, strict=True)):
            tensor[row, :, max(filled, 0) :] = tensor[row, :, :first] = torch.nan
    return tuple(map(fp8.as_cached, kv, SCALES)) if in_fp8 else tuple(kv)
