"""Plain PyTorch, written to be read. These five signatures are the stage contract.

Weights have Hugging Face's `(in, out)` layout, `x` is `(rows, features)`, and no argument is modified.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.impls._pytorch import check as check
from gpt2block.impls._pytorch import takes_matmul


def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@takes_matmul
def qkv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight)


@takes_matmul
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """`q`, `k` and `v` are strided `(batch, seq, heads, head_dim)` views, and the result has that shape."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(1, 2)


@takes_matmul
def proj(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return residual + torch.addmm(bias, x, weight)


@takes_matmul
def mlp(
    x: Tensor, fc_weight: Tensor, fc_bias: Tensor, out_weight: Tensor, out_bias: Tensor, residual: Tensor
) -> Tensor:
    hidden = F.gelu(torch.addmm(fc_bias, x, fc_weight), approximate="tanh")
    return residual + torch.addmm(out_bias, hidden, out_weight)
