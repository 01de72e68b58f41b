"""`torch.compile` over the whole block, or over any run of consecutive steps.

The spelling is the one that Inductor runs fastest: products stay with cuBLAS, with the GELU in its epilogue, attention
goes to cuDNN, and Inductor writes the LayerNorms and the residual additions.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.contract import STAGE_OF, Shape, Span, Spec, Weights
from gpt2block.impls import eager
from gpt2block.impls._pytorch import attention_backends, operand_dtype, operands, reject_params, tf32_flags
from gpt2block.impls._pytorch import check as check


class Case(NamedTuple):
    """All that the compiled code depends on. The weights are arguments, so blocks of one size share a compilation."""

    stages: tuple[str, ...]
    shape: Shape
    sizes: tuple[int, int, int]  # width, heads, inner
    eps: float
    scale: float
    causal: bool
    dtype: str
    matmul: str
    device: torch.device


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span:
    reject_params(steps, spec)
    stages = tuple(STAGE_OF[step] for step in steps)
    tensors = tuple(operands(step, weights, spec) for step in steps)
    fixed = (spec.width, spec.heads, spec.inner), spec.eps, spec.scale, spec.causal, spec.dtype, spec.matmul
    adds = "proj" in stages or "mlp" in stages
    # Before a LayerNorm the value is the residual. Passing it once spares Dynamo a guard on whether the two alias.
    takes_residual = adds and stages[0] != "layernorm"

    def run(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        function = compiled(Case(stages, shape, *fixed, value.device))
        with torch.no_grad(), tf32_flags(spec.matmul), attention_backends(value.device):
            value, updated = function(value.contiguous(), residual.contiguous() if takes_residual else None, tensors)
        return value, updated if adds else residual

    return Span(steps, "compile", run)


@functools.cache
def compiled(case: Case) -> Callable[..., tuple[Tensor, Tensor]]:
    """Dynamo stops compiling a code object after eight shapes, so each case gets a code object of its own."""
    stages, shape, (width, heads, _), eps, scale, causal, dtype, matmul, device = case
    batch, seq = shape
    storage, operand = operand_dtype(dtype), operand_dtype(matmul)
    # On a CPU the fused operator is the erf GELU, and cuBLASLt does not promise a tanh as accurate as fp32.
    gelu_in_epilogue = device.type == "cuda" and matmul != "fp32"

    def block(value: Tensor, given: Tensor | None, weights: tuple[tuple[Tensor, ...], ...]) -> tuple[Tensor, Tensor]:
        residual = value if given is None else given
        for stage, w in zip(stages, weights, strict=True):
            value = value if stage == "layernorm" else value.to(operand)
            if stage == "layernorm":
                value = eager.layernorm(value, w[0], w[1], eps)
            elif stage == "qkv":
                value = eager.qkv(value, *w)
            elif stage == "attention":
                q, k, v = value.view(batch, seq, 3, heads, -1).unbind(2)
                value = eager.attention(q, k, v, causal, scale).reshape(-1, width)
            elif stage == "proj":
                value = residual = eager.proj(value, *w, residual)
            else:
                if gelu_in_epilogue:
                    hidden = torch._addmm_activation(w[1], value, w[0], use_gelu=True)
                else:
                    hidden = F.gelu(torch.addmm(w[1], value, w[0]), approximate="tanh")
                value = residual = eager.proj(hidden, w[2], w[3], residual)
        return value.to(storage), residual

    own = FunctionType(block.__code__.replace(), block.__globals__, closure=block.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)
