"""Plain PyTorch, written to be read. These five signatures are the stage contract, and `block` shows how they fit.

Weights have Hugging Face's `(in, out)` layout, `x` is `(rows, features)`, and no argument is modified.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core import fp8, int4
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.masking import valid_keys, visible_keys
from gpt2block.core.precision import FLOAT_PRECISIONS, FP8_PRECISIONS, INT4_PRECISIONS
from gpt2block.impls._pytorch import applies_matmul, check


def block(x: Tensor, weights: Mapping[str, Tensor], heads: int, eps: float, causal: bool, scale: float) -> Tensor:
    """`x` is `(batch, seq, width)`, and `weights` a GPT2Block's state dict."""

    def of(layer: str) -> tuple[Tensor, Tensor]:
        return weights[f"{layer}.weight"], weights[f"{layer}.bias"]

    residual = x.flatten(0, 1)
    hidden = layernorm(residual, *of("ln_1"), eps)
    q, k, v = qkv(hidden, *of("attn.c_attn")).view(*x.shape[:2], 3, heads, -1).unbind(2)
    hidden = attention(q, k, v, causal, scale).reshape(residual.shape)
    residual = proj(hidden, *of("attn.c_proj"), residual)
    hidden = layernorm(residual, *of("ln_2"), eps)
    return mlp(hidden, *of("mlp.c_fc"), *of("mlp.c_proj"), residual).view(x.shape)


def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@applies_matmul
def qkv(x: Tensor, weight: Tensor, bias: Tensor, *, matmul: str | None = None) -> Tensor:
    return linear(x, weight, bias, matmul)


@applies_matmul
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
) -> Tensor:
    """`q`, `k` and `v` are strided `(batch, seq, heads, head_dim)` views, and the result has the shape of `q`.

    With a cache, `k` and `v` are longer than `q`, and the last query sits at the last valid key. A row's valid keys run
    from `start` up to `length`, and the others may hold anything. A query that sees no key gives zeros.
    """
    seq, keys, grouped = q.shape[1], k.shape[1], bool(k.shape[2] != q.shape[2])
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if start is None and length is None and keys == seq:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped).transpose(
            1, 2
        )

    valid = valid_keys(keys, start, length, q.device)
    visible = visible_keys(valid, seq, keys - seq if length is None else length.clamp(seq, keys) - seq, causal)
    # A probability of zero does not cancel a NaN.
    k, v = (tensor.where(valid[:, None, :, None], 0) for tensor in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=grouped)
    return out.where(visible.any(-1, keepdim=True), 0).transpose(1, 2)


@applies_matmul
def proj(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, *, matmul: str | None = None) -> Tensor:
    return residual + linear(x, weight, bias, matmul)


@applies_matmul
def mlp(
    x: Tensor,
    fc_weight: Tensor,
    fc_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    residual: Tensor,
    *,
    matmul: str | None = None,
) -> Tensor:
    hidden = F.gelu(linear(x, fc_weight, fc_bias, matmul), approximate="tanh")
    return residual + linear(hidden, out_weight, out_bias, matmul)


def linear(x: Tensor, weight: Tensor, bias: Tensor, matmul: str | None) -> Tensor:
    return torch.addmm(bias, *emulated(x, weight, matmul))


def emulated(x: Tensor, weight: Tensor, matmul: str | None) -> tuple[Tensor, Tensor]:
    """The operands with a quantised format's values, in the storage type."""
    if matmul == "fp8":
        return fp8.rounded_rows(x), fp8.rounded_weight(weight)
    return x, int4.rounded_weight(weight.T).T if matmul == "int4" else weight


IMPL = Impl(
    name="eager",
    check=check,
    precisions=(*FLOAT_PRECISIONS, *FP8_PRECISIONS, *INT4_PRECISIONS),
    traceable=True,
    functions={
        "layernorm": StageFunction(layernorm, takes_matmul=False),
        "qkv": StageFunction(qkv),
        "attention": StageFunction(attention, takes_lengths=True),
        "proj": StageFunction(proj),
        "mlp": StageFunction(mlp),
    },
)
