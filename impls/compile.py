"""`torch.compile` over the whole block, or over any run of consecutive steps.

The spelling is the one that Inductor runs fastest: GEMMs stay with cuBLAS, with the GELU in its epilogue, attention
goes to cuDNN, and Inductor writes the LayerNorms and the residual additions.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.family import stages_of
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.nvtx import in_range
from gpt2block.core.planner import bind
from gpt2block.core.precision import torch_dtype
from gpt2block.core.spec import ForwardContext, OpenRange, Span, SpanFn, Spec, Weights, chain
from gpt2block.impls import eager
from gpt2block.impls._inductor_ranges import compile_options
from gpt2block.impls._pytorch import attention_backends, check, operands, reject_params, tf32_flags
from gpt2block.native import torch_private


class GraphKey(NamedTuple):
    """All that the compiled code depends on. The weights are arguments, so blocks of one size share a compilation."""

    stages: tuple[str, ...]
    batch: int
    seq: int
    width: int
    heads: int
    inner: int
    eps: float
    scale: float
    causal: bool
    dtype: str
    matmul: str
    device: torch.device
    open_range: OpenRange | None  # which changes how the code is called, and not the code


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span:
    reject_params(steps, spec)
    plain = one_graph(steps, weights, spec)
    if "attention" not in steps:
        return Span(steps, "compile", plain)

    @functools.cache
    def around_the_cache() -> SpanFn:
        """The cache is written outside the graphs, which would otherwise copy all of it to change one slot."""
        cut = steps.index("attention")
        before, after = ([one_graph(side, weights, spec)] if side else [] for side in (steps[:cut], steps[cut + 1 :]))
        attention = bind("attention", StageFunction(masked_attention), weights, spec)
        return chain([*before, in_range(["attention"], attention, spec), *after])

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        return (plain if context.metadata is None else around_the_cache())(value, residual, context)

    return Span(steps, "compile", run, takes_metadata=True)


def one_graph(steps: tuple[str, ...], weights: Weights, spec: Spec) -> SpanFn:
    stages = stages_of(steps)
    tensors = weights.keep(tuple(operands(step, weights, spec) for step in steps))
    fixed = {
        name: getattr(spec, name) for name in ("width", "heads", "inner", "eps", "scale", "causal", "dtype", "matmul")
    }
    adds = "proj" in stages or "mlp" in stages
    # Before a LayerNorm the value is the residual. Passing it once spares Dynamo a guard on whether the two alias.
    takes_residual = adds and stages[0] != "layernorm"

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        key = GraphKey(stages, context.batch, context.seq, device=value.device, open_range=spec.open_range, **fixed)
        function = compiled(key)
        with torch.no_grad(), tf32_flags(spec.matmul), attention_backends(value.device):
            value, updated = function(value.contiguous(), residual.contiguous() if takes_residual else None, tensors)
        return value, updated if adds else residual

    return in_range(stages, run, spec)


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    *,
    start: Tensor | None,
    length: Tensor | None,
    matmul: str,
) -> Tensor:
    start, length = (None if counts is None else counts.contiguous() for counts in (start, length))
    case = q.shape, q.dtype, q.device, k.stride(1) < k.stride(2), start is None, length is None
    function = compiled_attention(causal, scale, matmul, case)
    with torch.no_grad(), tf32_flags(matmul), attention_backends(q.device):
        return function(q, k, v, start, length)


@functools.cache
def compiled_attention(causal: bool, scale: float, matmul: str, _case: tuple[Any, ...]) -> Callable[..., Tensor]:
    """Shared by caches of every capacity: at the second one Dynamo compiles again, for any."""
    operand = torch_dtype(matmul)

    def attention(q: Tensor, k: Tensor, v: Tensor, start: Tensor | None, length: Tensor | None) -> Tensor:
        out = eager.attention(q.to(operand), k.to(operand), v.to(operand), causal, scale, start=start, length=length)
        return out.to(q.dtype)

    return torch.compile(with_own_code(attention), fullgraph=True)


@functools.cache
def compiled(key: GraphKey) -> Callable[..., tuple[Tensor, Tensor]]:
    """Dynamo stops compiling a code object after eight shapes, so each case gets a code object of its own."""
    stages, batch, seq, width, heads, _, eps, scale, causal, dtype, matmul, device, open_range = key
    storage, operand = torch_dtype(dtype), torch_dtype(matmul)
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
                    hidden = torch_private.addmm_activation(w[1], value, w[0], use_gelu=True)
                else:
                    hidden = F.gelu(torch.addmm(w[1], value, w[0]), approximate="tanh")
                value = residual = eager.proj(hidden, w[2], w[3], residual)
        return value.to(storage), residual

    return torch.compile(with_own_code(block), fullgraph=True, dynamic=False, **compile_options(stages, open_range))


def with_own_code(function: Any) -> Callable[..., Any]:
    return FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


IMPL = Impl(name="compile", check=check, fuse=fuse)
