"""The fused operators of a Llama block: residual add with RMSNorm, RoPE, SwiGLU and masked softmax."""

import functools

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.impls._operators import Operators, Pair, Rotation
from gpt2block.ops.definition import Operator, require, require_dims


@functools.cache
def kernels_of(impl: str, device: torch.device) -> Operators:
    """Triton is imported only for its own."""
    if impl == "triton":
        from gpt2block.impls.triton.operators import TritonOperators

        return TritonOperators()
    if device.type != "cuda":
        raise Unsupported(f"cuda's operators need an NVIDIA GPU, and the tensors are on {device}. Use triton's.")
    from gpt2block.impls._cuda_operators import CudaOperators

    return CudaOperators()


def check_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Pair:
    require_dims("x", x, "..., width")
    require("residual", residual, x.shape, x)
    require("weight", weight, x.shape[-1:], x)
    return x, x


def add_rms_norm(operators: Operators, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Pair:
    out, total = operators.add_rms_norm(x.reshape(-1, len(weight)), residual.reshape(-1, len(weight)), weight, eps)
    return out.view(x.shape), total.view(x.shape)


def check_rope(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, scale: float = 1.0) -> Pair:
    for name, heads in (("q", q), ("k", k)):
        require_dims(name, heads, "..., heads, head_dim")
    *tokens, _, head_dim = q.shape
    if head_dim % 2:
        raise UsageError(f"RoPE turns pairs of features, and head_dim is {head_dim}. Make it even.")
    require("k", k, (*tokens, k.shape[-2], head_dim), q)
    require("positions", positions, tuple(tokens), q, torch.int32)
    require("inv_freq", inv_freq, (head_dim // 2,), q, torch.float32)
    return q, k


def rope(operators: Operators, q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, scale: float = 1.0) -> Pair:
    def by_token(heads: Tensor) -> Tensor:
        return (heads if heads.stride(-1) == 1 else heads.contiguous()).reshape(positions.numel(), *heads.shape[-2:])

    out = q.new_empty(q.shape), k.new_empty(k.shape)
    rotation = Rotation(positions.reshape(-1), inv_freq, scale)
    operators.rope((by_token(q), by_token(k)), (by_token(out[0]), by_token(out[1])), rotation)
    return out


def check_swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor]:
    require_dims("gate", gate, "..., inner")
    require("up", up, gate.shape, gate)
    return (gate,)


def swiglu(operators: Operators, gate: Tensor, up: Tensor) -> Tensor:
    return operators.swiglu(gate.reshape(-1, gate.shape[-1]), up.reshape(-1, gate.shape[-1])).view(gate.shape)


def check_masked_softmax(
    scores: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool = False
) -> tuple[Tensor]:
    require_dims("scores", scores, "batch, heads, seq, keys")
    if mask is not None:
        sizes = zip(reversed(mask.shape), reversed(scores.shape), strict=False)
        broadcasts = mask.dim() <= scores.dim() and all(own == 1 or own == wanted for own, wanted in sizes)
        require("mask", mask, mask.shape if broadcasts else scores.shape, scores, torch.bool)
    return (scores,)


def masked_softmax(
    operators: Operators, scores: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool = False
) -> Tensor:
    return operators.masked_softmax(scores, None if mask is None else mask.expand(scores.shape), scale, causal)


OPERATORS = (
    Operator(
        "(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
        check_add_rms_norm,
        add_rms_norm,
        kernels_of,
    ),
    Operator(
        "(Tensor q, Tensor k, Tensor positions, Tensor inv_freq, float scale=1.0) -> (Tensor, Tensor)",
        check_rope,
        rope,
        kernels_of,
    ),
    Operator("(Tensor gate, Tensor up) -> Tensor", check_swiglu, swiglu, kernels_of),
    Operator(
        "(Tensor scores, Tensor? mask=None, float scale=1.0, bool causal=False) -> Tensor",
        check_masked_softmax,
        masked_softmax,
        kernels_of,
    ),
)
