"""The best block that can be assembled from cuBLASLt and cuDNN, in seven launches.

A cuBLASLt product can add a bias or accumulate into its output, but PyTorch does not offer both at once. So each
LayerNorm, a small Triton kernel with a row per program, also writes `residual + bias` for the product that closes its
half of the block, and that product accumulates into it:

    norm, qkv + bias, cuDNN attention, += proj        norm, fc + bias + GELU, += out

The first and the last kernel of a half cannot run apart, so each half is one span without parts, though a profile
shows every kernel under its own stage. Where a swap cuts a half, the single stages run, and the residual costs a launch
of its own.

PyTorch's cuDNN attention takes no lengths from the device, so a cache goes to its FlashAttention, which does. So do a
few short sequences, for which that is faster.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from gpt2block import catalog, ranges
from gpt2block.contract import STEPS, Bounds, Shape, Span, Spec, Unsupported, Weights, dtype_name, torch_dtype
from gpt2block.impls import _flash, _pytorch, eager
from gpt2block.impls._pytorch import BACKENDS, attention_backends, operand_dtype, operands, reject_params, tf32_flags
from gpt2block.impls.triton.launch import cross_compile, launch, stand_in_weights
from gpt2block.steps import bind

ATTENTION_HALF, MLP_HALF = STEPS[:4], STEPS[4:]
FAST_BACKENDS = ("cudnn", "flash")  # under the others, a cache is masked like any padding
SHORT_KEYS, FEW_HEADS = 128, 64


def check(stage: str, spec: Spec) -> None:
    if spec.arch is None:
        raise Unsupported("libs is cuBLASLt and cuDNN, which need an NVIDIA GPU, and this is a CPU. Use eager or hf.")
    _pytorch.check(stage, spec)
    if stage == "attention":
        catalog.require("params.attention.backend", spec.params.get(stage, {}).get("backend", "cudnn"), BACKENDS)


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps not in (ATTENTION_HALF, MLP_HALF):
        return None
    reject_params(tuple(step for step in steps if step != "attention"), spec)
    norm, closing_bias = weights.of(steps[0]), weights.of(steps[-1])[-1]
    opening, closing = operands(steps[1], weights, spec)[:2], weights.of(steps[-1])[-2].to(operand_dtype(spec.matmul))

    def norm_ahead(value: Tensor) -> tuple[Tensor, Tensor]:
        normed, out = value.new_empty(value.shape, dtype=closing.dtype), value.new_empty(value.shape)
        normalise(value, norm, spec.eps, normed, closing_bias, out)
        return normed, out

    def close(inner: Tensor, out: Tensor) -> None:
        if out.dtype == closing.dtype:
            out.addmm_(inner, closing)
        else:
            torch.addmm(out, inner, closing, out_dtype=out.dtype, out=out)

    first, last = ranges.within(["layernorm"], norm_ahead), ranges.within([steps[-1]], close)
    project, activate = ranges.within(["qkv"], eager.qkv), ranges.within(["mlp"], gelu_product)
    attend = ranges.within(["attention"], attending(weights, spec)) if steps == ATTENTION_HALF else None

    def run(value: Tensor, residual: Tensor, shape: Shape, bounds: Bounds | None = None) -> tuple[Tensor, Tensor]:
        normed, out = first(value)
        with tf32_flags(spec.matmul):
            if attend:
                last(attend(project(normed, *opening), shape, bounds), out)
            else:
                last(activate(normed, opening, spec.matmul), out)
        return out, out

    return Span(steps, "libs", run)


def attending(weights: Weights, spec: Spec) -> Callable[[Tensor, Shape, Bounds | None], Tensor]:
    """Attention between two products, and so from and to their operand type."""
    plain, cached = (bind("attention", kernel, weights, spec) for kernel in (attention, cached_attention))
    storage = torch_dtype(spec.dtype)

    def attend(mixed: Tensor, shape: Shape, bounds: Bounds | None) -> Tensor:
        if bounds is None:
            return plain(mixed, mixed, shape)[0]
        padded = bounds.start is not None or bounds.length is not None
        stored = mixed.to(storage)  # as a cache is
        return (plain if padded else cached)(stored, stored, shape, bounds)[0].to(mixed.dtype)

    return attend


def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    normalise(x, (weight, bias), eps, out)
    return out


qkv, proj = eager.qkv, eager.proj  # one cuBLASLt call with a bias epilogue is already the best there is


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
    backend: str | None = None,
) -> Tensor:
    ignores_positions = q.shape[1] == 1 or not causal
    if start is None and length is not None and ignores_positions and flash_fits(q, k, v, backend):
        return _flash.attention(q, k, v, False, scale, length.clamp(0, k.shape[1]))
    with attention_backends(q.device, backend or fastest_backend(k)):
        return eager.attention(q, k, v, causal, scale, start=start, length=length, matmul=matmul)


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    *,
    start: Tensor | None = None,
    length: Tensor | None = None,
    matmul: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Without padding, `length` comes from the cache write. It then holds all the queries and fits, or is 0."""
    if length is not None and flash_fits(q, k, v, backend):
        return _flash.attention(q, k, v, causal, scale, length)
    return attention(q, k, v, causal, scale, start=start, length=length, matmul=matmul, backend=backend)


def fastest_backend(k: Tensor) -> str:
    """cuDNN clears some memory in a launch of its own, which a few short sequences do not win back."""
    batch, keys, heads, _ = k.shape
    return "flash" if keys <= SHORT_KEYS and batch * heads <= FEW_HEADS else "cudnn"


def flash_fits(q: Tensor, k: Tensor, v: Tensor, backend: str | None) -> bool:
    return backend in (None, *FAST_BACKENDS) and _flash.covers(q, k, v)


def mlp(
    x: Tensor,
    fc_weight: Tensor,
    fc_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    residual: Tensor,
    matmul: str | None = None,
) -> Tensor:
    matmul = matmul or dtype_name(x.dtype)
    x, *fc, out_weight, out_bias = (t.to(operand_dtype(matmul)) for t in (x, fc_weight, fc_bias, out_weight, out_bias))
    with tf32_flags(matmul):
        return eager.proj(gelu_product(x, tuple(fc), matmul), out_weight, out_bias, residual)


def gelu_product(x: Tensor, layer: tuple[Tensor, ...], matmul: str) -> Tensor:
    weight, bias = layer
    if matmul == "fp32":  # cuBLASLt does not promise a tanh as accurate as fp32
        return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")
    return torch._addmm_activation(bias, x, weight, use_gelu=True)


def normalise(
    x: Tensor,
    norm: tuple[Tensor, ...],
    eps: float,
    normed: Tensor,
    next_bias: Tensor | None = None,
    biased: Tensor | None = None,
) -> None:
    """Writes the LayerNorm of `x` to `normed`, and `x + next_bias` to `biased` if given."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (x, *norm, next_bias)]
    launch(
        norm_and_bias, (rows,), x.device, *inputs, normed, biased, eps, width, block, num_warps=max(2, block // 1024)
    )


@triton.jit
def norm_and_bias(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    next_bias: tl.tensor,
    normed: tl.tensor,
    biased: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(normed + offsets, unit * tl.load(gain + columns, inside) + tl.load(shift + columns, inside), inside)
    if biased is not None:
        tl.store(biased + offsets, row + tl.load(next_bias + columns, inside), inside)


def compiled_kernels(stage: str, spec: Spec, batch: int, seq: int) -> list[Any]:
    """The one kernel here that is not a library's, as a whole block and as a single stage launch it. Needs no GPU."""
    if stage != "layernorm":
        return []
    weights = stand_in_weights(spec)
    x = weights.ln_1[0].new_empty(batch * seq, spec.width)
    with cross_compile(spec) as kernels:
        normalise(x, weights.ln_1, spec.eps, x.to(operand_dtype(spec.matmul)), weights.proj[1], x)
        normalise(x, weights.ln_1, spec.eps, x)
    return kernels
