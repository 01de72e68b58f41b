"""Plain PyTorch, written to be read. These five signatures are the stage contract.

Weights have Hugging Face's `(in, out)` layout, `x` is `(rows, features)`, and no argument is modified.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.bounds import valid_keys, visible_keys
from gpt2block.impls._pytorch import check as check
from gpt2block.impls._pytorch import takes_matmul


def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@takes_matmul
def qkv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight)


@takes_matmul
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    *,
    start: Tensor | None = None,
    length: Tensor | None = None,
) -> Tensor:
    """`q`, `k` and `v` are strided `(batch, seq, heads, head_dim)` views, and the result has the shape of `q`.

    With a cache, `k` and `v` are longer than `q`, and the last query sits at the last valid key. A row's valid keys run
    from `start` up to `length`, and the others may hold anything. A query that sees no key gives zeros.
    """
    seq, keys = q.shape[1], k.shape[1]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if start is None and length is None and keys == seq:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(1, 2)

    valid = valid_keys(keys, start, length, q.device)
    visible = visible_keys(valid, seq, keys - seq if length is None else length.clamp(seq, keys) - seq, causal)
    k, v = (tensor.where(valid[:, None, :, None], 0) for tensor in (k, v))  # a weight of zero does not cancel a NaN
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale)
    return out.where(visible.any(-1, keepdim=True), 0).transpose(1, 2)


@takes_matmul
def proj(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return residual + torch.addmm(bias, x, weight)


@takes_matmul
def mlp(
    x: Tensor, fc_weight: Tensor, fc_bias: Tensor, out_weight: Tensor, out_bias: Tensor, residual: Tensor
) -> Tensor:
    hidden = F.gelu(torch.addmm(fc_bias, x, fc_weight), approximate="tanh")
    return residual + torch.addmm(out_bias, hidden, out_weight)
