"""How `libs` hands a cache to FlashAttention. On a card, tests/core/test_masking.py checks the kernel's results."""

import pytest
import torch

from gpt2block.impls import _flash, eager, libs


def variable_length(q, k, v, q_starts, k_starts, seq, keys, dropout, causal, debug, *, scale, seqused_k):
    """PyTorch's operator, which has no kernel for a CPU, by its definition."""
    rows = []
    for first, key, count in zip(q_starts.tolist(), k_starts.tolist(), seqused_k.tolist(), strict=False):
        views = q[None, first : first + seq], k[None, key : key + count], v[None, key : key + count]
        rows.append(eager.attention(*views, causal, scale)[0])
    return (torch.cat(rows),)


@pytest.mark.parametrize("seq", [1, 3])
def test_each_row_is_found_in_the_cache_as_it_lies(monkeypatch, seq):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", variable_length)
    q = torch.randn(3, seq, 3, 2, 8)[:, :, 0]
    k, v = torch.randn(2, 3, 2, 12, 8)[:, :, :, 1:10].transpose(2, 3)
    length = torch.tensor([9, 3, 5], dtype=torch.int32)
    got = _flash.attention(q, k, v, True, 0.3, length)
    torch.testing.assert_close(got, eager.attention(q, k, v, True, 0.3, length=length))


@pytest.mark.gpu
def test_decode_copies_no_cache():
    q = torch.randn(4, 1, 12, 64, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 4, 12, 1024, 64, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
    length = torch.tensor([1024, 0, 1, 700], device="cuda", dtype=torch.int32)
    k[3, 700:] = v[3, 700:] = torch.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = libs.attention(q, k, v, True, 0.125, length=length)
    assert torch.cuda.max_memory_allocated() - before < k.nbytes / 10
    assert got.isfinite().all() and not got[1].any() and torch.equal(got[2], v[2, :1])
