"""Caches and padding by their definition, and a check of a block's call against it."""

import functools

import torch

from gpt2block.impls import eager
from tests.impls.reference import EPS, assert_right, parameters


def counts(case, values):
    return None if values is None else torch.tensor(values, dtype=torch.int32, device=case.device)


def by_definition(q, k, v, causal, scale, firsts, starts, ends, matmul=None):
    """Each row's valid keys are cut out, and its queries sit at the keys from its entry of `firsts` on."""
    out = torch.zeros_like(q)
    if matmul == "fp16":
        q, k, v = q.half(), k.half(), v.half()
    for row, (first, start, end) in enumerate(zip(firsts, starts, ends, strict=True)):
        scores = torch.einsum("qhd,khd->hqk", q[row], k[row, start:end]) * scale
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(first - start + 1)
        out[row] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0), v[row, start:end])
    return out


def block_by_definition(x, k_cache, v_cache, *w, causal, past, starts, ends, matmul=None):
    batch, seq, width = x.shape
    rows = x.reshape(-1, width)
    mixed = eager.qkv(eager.layernorm(rows, *w[0:2], EPS), *w[2:4], matmul=matmul)
    q, *new = mixed.view(batch, seq, 3, k_cache.shape[1], -1).unbind(2)
    k, v = k_cache.transpose(1, 2).clone(), v_cache.transpose(1, 2).clone()
    for row, first in enumerate(past):
        k[row, first : first + seq], v[row, first : first + seq] = new[0][row], new[1][row]
    attended = by_definition(q, k, v, causal, q.shape[3] ** -0.5, past, starts, ends, matmul)
    rows = eager.proj(attended.reshape(-1, width), *w[4:6], rows, matmul=matmul)
    return eager.mlp(eager.layernorm(rows, *w[6:8], EPS), *w[8:12], rows, matmul=matmul).view(x.shape)


def new_cache(case, past, capacity, start=None):
    """NaN wherever a row has no valid key."""
    kv = [case.normal(len(past), case.width // 64, capacity, 64, seed=seed) for seed in (1, 2)]
    for tensor in kv:
        for row, filled in enumerate(past):
            tensor[row, :, max(filled, 0) :] = tensor[row, :, : start[row] if start else 0] = torch.nan
    return tuple(kv)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def assert_by_definition(got, case, x, kv, past, start=None, length=None, causal=True):
    ends = [min(first + x.shape[1], length[row] if length else 2**31) for row, first in enumerate(past)]
    positions = {"past": past, "starts": start or [0] * len(past), "ends": ends}
    function = functools.partial(block_by_definition, causal=causal, **positions)
    assert_right(got, function, (x, *kv, *parameters(case.source())), case.matmul, residual=x)


def check_call(case, seq, past, capacity, start=None, length=None, causal=True, block=None):
    x, kv = case.normal(len(past), seq, case.width), new_cache(case, past, capacity, start)
    before, on_device = [tensor.clone() for tensor in kv], counts(case, past)
    block = block or case.block(causal=causal)
    got = block(x, kv=kv, past=on_device, start=counts(case, start), length=counts(case, length))
    assert_by_definition(got, case, x, before, past, start, length, causal)
    assert on_device.tolist() == past
    for tensor, old in zip(kv, before, strict=True):
        for row, first in enumerate(past):
            assert tensor[row, :, first : first + seq].isfinite().all()
            old[row, :, first : first + seq] = tensor[row, :, first : first + seq]
        assert same_bits(tensor, old)
