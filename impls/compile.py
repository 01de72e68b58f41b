"""`torch.compile` over the whole block, or over any run of consecutive steps.

The spelling is the one that Inductor runs fastest: GEMMs stay with cuBLAS, with the GELU in its epilogue, attention
goes to cuDNN, and Inductor writes the LayerNorms and the residual additions.
"""

import functools
from collections.abc import Callable
from dataclasses import fields
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.family import Hyperparameters, stages_of
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.nvtx import in_range
from gpt2block.core.planner import bind, split_heads
from gpt2block.core.positions import Positions
from gpt2block.core.precision import torch_dtype
from gpt2block.core.spec import ForwardContext, OpenRange, Span, SpanFn, Spec, Weights, chain
from gpt2block.impls import eager
from gpt2block.impls._inductor_ranges import compile_options
from gpt2block.impls._pytorch import attention_backends, check, operands, reject_params, tf32_flags
from gpt2block.native import torch_private
from gpt2block.native.library import contiguous


class GraphKey(NamedTuple):
    """All that the compiled code depends on. The weights are arguments, so blocks of one size share a compilation."""

    stages: tuple[str, ...]
    batch: int
    seq: int
    hparams: Hyperparameters
    causal: bool
    dtype: str
    matmul: str
    device: torch.device
    open_range: OpenRange | None  # which changes how the code is called, and not the code


class Spelling(NamedTuple):
    """How one family's steps are written for the compiler."""

    operands: Callable[[str, Weights, Spec], tuple[Any, ...]]  # a step's weights
    # Of a stage other than attention: from its name, the value, those weights, the positions and the key.
    step: Callable[[str, Tensor, tuple[Any, ...], Any, GraphKey], Tensor]


def gpt2_step(stage: str, x: Tensor, w: tuple[Any, ...], positions: None, key: GraphKey) -> Tensor:
    if stage == "layernorm":
        return eager.layernorm(x, w[0], w[1], key.hparams.eps)
    # On a CPU the fused operator is the erf GELU, and cuBLASLt does not promise a tanh as accurate as fp32.
    if stage == "mlp" and key.device.type == "cuda" and key.matmul != "fp32":
        x = torch_private.addmm_activation(w[1], x, w[0], use_gelu=True)
    elif stage == "mlp":
        x = F.gelu(torch.addmm(w[1], x, w[0]), approximate="tanh")
    return torch.addmm(w[-1], x, w[-2])


def fuse(spelling: Spelling, steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span:
    reject_params(steps, spec)
    tensors = weights.keep({step: spelling.operands(step, weights, spec) for step in steps})
    counter = Positions(weights) if spec.family.takes_positions else None

    def one_graph(own: tuple[str, ...]) -> SpanFn:
        return graph_of(spelling, own, tuple(tensors[step] for step in own), counter if "qkv" in own else None, spec)

    plain = one_graph(steps)
    if "attention" not in steps:
        return Span(steps, "compile", plain)

    # The cache is written outside the graphs, which would otherwise copy all of it to change one slot.
    cut = steps.index("attention")
    before, after = ([one_graph(side)] if side else [] for side in (steps[:cut], steps[cut + 1 :]))
    attention = bind("attention", StageFunction(masked_attention), weights, spec)
    around_the_cache = chain([*before, in_range(["attention"], attention, spec), *after])

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        return (plain if context.metadata is None else around_the_cache)(value, residual, context)

    return Span(steps, "compile", run, takes_metadata=True)


def graph_of(
    spelling: Spelling, steps: tuple[str, ...], tensors: tuple[Any, ...], counter: Positions | None, spec: Spec
) -> SpanFn:
    stages = stages_of(steps)
    hparams = Hyperparameters(**{field.name: getattr(spec, field.name) for field in fields(Hyperparameters)})
    fixed = hparams, spec.causal, spec.dtype, spec.matmul
    adds = "proj" in stages or "mlp" in stages
    # Before a LayerNorm the value is the residual. Passing it once spares Dynamo a guard on whether the two alias.
    takes_residual = adds and stages[0] != "layernorm"

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        key = GraphKey(stages, context.batch, context.seq, *fixed, value.device, spec.open_range)
        function, positions = compiled(spelling, key), counter.of(context) if counter else None
        with torch.no_grad(), tf32_flags(spec.matmul), attention_backends(value.device):
            given = residual.contiguous() if takes_residual else None
            value, updated = function(value.contiguous(), given, tensors, positions)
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
    start, length = contiguous(start, length)
    case = q.shape, k.shape[2], q.dtype, q.device, k.stride(1) < k.stride(2), start is None, length is None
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
def compiled(spelling: Spelling, key: GraphKey) -> Callable[..., tuple[Tensor, Tensor]]:
    """Dynamo stops compiling a code object after eight shapes, so each case gets a code object of its own."""
    storage, operand, hparams = torch_dtype(key.dtype), torch_dtype(key.matmul), key.hparams

    def block(value: Tensor, given: Tensor | None, weights: tuple[Any, ...], positions: Any) -> tuple[Tensor, Tensor]:
        residual = value if given is None else given
        for stage, w in zip(key.stages, weights, strict=True):
            value = value if stage == "layernorm" else value.to(operand)
            if stage == "attention":
                q, k, v = split_heads(value, key.batch, key.seq, hparams)
                value = eager.attention(q, k, v, key.causal, hparams.scale).reshape(-1, hparams.attention_width)
            else:
                value = spelling.step(stage, value, w, positions, key)
            if stage in ("proj", "mlp"):
                value = residual = residual + value
        return value.to(storage), residual

    options = compile_options(key.stages, key.open_range)
    return torch.compile(with_own_code(block), fullgraph=True, dynamic=False, **options)


def with_own_code(function: Any) -> Callable[..., Any]:
    return FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


IMPL = Impl(name="compile", check=check, fuse=functools.partial(fuse, Spelling(operands, gpt2_step)))
