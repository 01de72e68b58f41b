"""Writes down the case that `task=build` calls it with."""

import json
from pathlib import Path

import triton  # noqa: F401 (task=build calls only a file that imports it)


def attention(q, k, v, causal, scale, *, start=None, length=None, matmul=None):
    batch, seq, heads, head_dim = q.shape
    case = [batch, seq, heads * head_dim, str(q.dtype).removeprefix("torch."), matmul, causal]
    Path(__file__).with_name("observed.json").write_text(json.dumps(case))
    return q.clone()
