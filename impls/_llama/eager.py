"""A Llama block in plain PyTorch, written to be read. These signatures are the family's stage contract.

Weights have Hugging Face's `(out, in)` layout. A bias or a head's norm that the block does not have is None.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.impl import Impl, StageFunction
from gpt2block.impls import eager
from gpt2block.impls._pytorch import applies_matmul, check


def rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, norm_weight.shape, norm_weight, eps)


@applies_matmul
def qkv_rope(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    v_bias: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    inv_freq: Tensor,
    positions: Tensor,
    eps: float,
    rope_scale: float,
    *,
    matmul: str | None = None,
) -> Tensor:
    """Each row of the result has the queries, then the keys, then the values."""
    q = rope(linear(x, q_weight, q_bias, matmul), q_norm, inv_freq, positions, eps, rope_scale)
    k = rope(linear(x, k_weight, k_bias, matmul), k_norm, inv_freq, positions, eps, rope_scale)
    return torch.cat([q, k, linear(x, v_weight, v_bias, matmul)], 1)


def rope(x: Tensor, norm: Tensor | None, inv_freq: Tensor, positions: Tensor, eps: float, rope_scale: float) -> Tensor:
    """Turns feature i of each head with feature i + head_dim / 2, after the head's RMSNorm if there is one."""
    heads = x.unflatten(1, (-1, 2 * len(inv_freq))).float()
    first, second = (heads if norm is None else rms_norm(heads, norm.float(), eps)).chunk(2, -1)
    angles = positions[:, None, None] * inv_freq
    cos, sin = rope_scale * angles.cos(), rope_scale * angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1).to(x.dtype)


grouped_attention = eager.attention  # query head h reads KV head h // (heads / kv_heads)


@applies_matmul
def o_proj(
    x: Tensor, o_weight: Tensor, o_bias: Tensor | None, residual: Tensor, *, matmul: str | None = None
) -> Tensor:
    return residual + linear(x, o_weight, o_bias, matmul)


@applies_matmul
def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    residual: Tensor,
    *,
    matmul: str | None = None,
) -> Tensor:
    hidden = F.silu(linear(x, gate_weight, None, matmul)) * linear(x, up_weight, None, matmul)
    return residual + linear(hidden, down_weight, None, matmul)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, matmul: str | None) -> Tensor:
    x, transposed = eager.emulated(x, weight.T, matmul)
    return F.linear(x, transposed.T, bias)


IMPL = Impl(
    name="eager",
    check=check,
    families=("llama",),
    precisions=eager.IMPL.precisions,
    traceable=True,
    functions={
        "rms_norm": StageFunction(rms_norm, takes_matmul=False),
        "qkv_rope": StageFunction(qkv_rope),
        "grouped_attention": StageFunction(grouped_attention, takes_lengths=True),
        "o_proj": StageFunction(o_proj),
        "gated_mlp": StageFunction(gated_mlp),
    },
)
