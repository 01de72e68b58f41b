"""The best block that can be assembled from cuBLASLt and cuDNN, in seven launches.

A cuBLASLt GEMM can add a bias or accumulate into its output, but PyTorch does not offer both at once. So each
LayerNorm, a small Triton kernel with a row per program, also writes `residual + bias` for the last GEMM of its
sublayer, and that GEMM accumulates into it:

    norm, qkv + bias, cuDNN attention, += proj        norm, fc + bias + GELU, += out

The first and the last kernel of a sublayer cannot run apart, so each sublayer is one span without parts, though a
profile shows every kernel under its own stage. Where a swap cuts a sublayer, the single stages run, and the residual
costs a launch of its own.

One token behind a cache goes to cuDNN with a mask. Several go to PyTorch's FlashAttention, which takes lengths from the
device. So do a few short sequences, for which that is faster.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.errors import Unsupported, require_choice
from gpt2block.core.family import STEPS
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.nvtx import in_range
from gpt2block.core.planner import bind, split_heads
from gpt2block.core.precision import INT4_PRECISIONS, dtype_name, torch_dtype
from gpt2block.core.spec import ForwardContext, Span, Spec, Weights
from gpt2block.impls import _cudnn, _flash, _fp8, _libs_int4, _pytorch, eager
from gpt2block.impls._glue import converted, normalise
from gpt2block.impls._libs_fp8 import LibraryKernels
from gpt2block.impls._pytorch import BACKENDS, attention_backends, reject_params, tf32_flags
from gpt2block.native import torch_private
from gpt2block.native.triton_launch import cross_compile, meta_tensor, meta_weights

ATTENTION_SUBLAYER, MLP_SUBLAYER = STEPS[:4], STEPS[4:]
FAST_BACKENDS = ("cudnn", "flash")  # under the others, a cache is masked like any padding
SHORT_KEYS, FEW_HEADS = 128, 64


def check(stage: str, spec: Spec) -> None:
    if spec.arch is None:
        raise Unsupported("libs is cuBLASLt and cuDNN, which need an NVIDIA GPU, and this is a CPU. Use eager or hf.")
    _pytorch.check(stage, spec)
    if spec.precision.of([stage]).is_int4:
        _libs_int4.check(stage, spec)
    if spec.precision.is_fp8:
        _fp8.require_card(spec)
    if stage == "attention":
        require_choice("params.attention.backend", spec.tunables(stage).get("backend", "cudnn"), BACKENDS)


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps not in (ATTENTION_SUBLAYER, MLP_SUBLAYER):
        return None
    reject_params(tuple(step for step in steps if step != "attention"), spec)
    norm = weights[steps[0]]
    weight, bias = weights[steps[1]][:2]
    last_weight, last_bias = weights[steps[-1]][-2:]
    weight, bias, last_weight = weights.keep(converted(weight, bias, last_weight, torch_dtype(spec.matmul)))

    def norm_ahead(value: Tensor) -> tuple[Tensor, Tensor]:
        normed = value.new_empty(value.shape, dtype=last_weight.dtype)
        out = value.new_empty(value.shape)
        normalise(value, norm, spec.eps, normed, last_bias, out)
        return normed, out

    def accumulate(inner: Tensor, out: Tensor) -> None:
        if out.dtype == last_weight.dtype:
            out.addmm_(inner, last_weight)
        else:
            torch.addmm(out, inner, last_weight, out_dtype=out.dtype, out=out)

    first = in_range(["layernorm"], norm_ahead, spec)
    project = in_range(["qkv"], eager.qkv, spec)
    attend = in_range(["attention"], attending(weights, spec), spec) if steps == ATTENTION_SUBLAYER else None
    activate = in_range(["mlp"], gemm_and_gelu, spec)
    last = in_range([steps[-1]], accumulate, spec)

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        normed, out = first(value)
        with tf32_flags(spec.matmul):
            if attend:
                last(attend(project(normed, weight, bias), context), out)
            else:
                last(activate(normed, (weight, bias), spec.matmul), out)
        return out, out

    return Span(steps, "libs", run, takes_metadata=True)


def attending(weights: Weights, spec: Spec) -> Callable[[Tensor, ForwardContext], Tensor]:
    """Attention between two GEMMs, and so from and to their operand type."""
    plain = bind("attention", ATTENTION, weights, spec)
    cached = bind("attention", replace(ATTENTION, call=cached_attention), weights, spec)
    storage = torch_dtype(spec.dtype)
    on_cudnn = spec.tunables("attention").get("backend", "cudnn") == "cudnn"

    def attend(qkv: Tensor, context: ForwardContext) -> Tensor:
        if context.metadata is None:
            return plain(qkv, qkv, context)[0]
        padded = context.metadata.start is not None or context.metadata.length is not None
        stored = qkv.to(storage)  # as a cache is
        cache = context.metadata.cache
        if on_cudnn and context.seq == 1 and not padded and isinstance(cache, DenseCache) and cache.capacity > 1:
            q, k, v = split_heads(stored, context.batch, 1, spec)
            if _flash.covers(q, *cache.gather()):  # cuDNN needs the same types and alignment
                return _cudnn.decode(q, k, v, spec.scale, cache).reshape(context.batch, -1)
        return (plain if padded else cached)(stored, stored, context)[0].to(qkv.dtype)

    return attend


def attention_alone(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps != ("attention",):
        return None
    attend = attending(weights, spec)
    return Span(steps, "libs", lambda qkv, residual, context: (attend(qkv, context), residual), takes_metadata=True)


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
    x, *fc, out_weight, out_bias = (t.to(torch_dtype(matmul)) for t in (x, fc_weight, fc_bias, out_weight, out_bias))
    with tf32_flags(matmul):
        return eager.proj(gemm_and_gelu(x, tuple(fc), matmul), out_weight, out_bias, residual)


def gemm_and_gelu(x: Tensor, layer: tuple[Tensor, ...], matmul: str) -> Tensor:
    weight, bias = layer
    if matmul == "fp32":  # cuBLASLt does not promise a tanh as accurate as fp32
        return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")
    return torch_private.addmm_activation(bias, x, weight, use_gelu=True)


def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
    """The kernels here that are not a library's, as a whole block and as a single stage launch them."""
    weights = meta_weights(spec)
    x = meta_tensor(spec, context.batch * context.seq, spec.width)
    cache = context.metadata.cache if context.metadata else None
    with cross_compile(spec) as kernels:
        if stage == "layernorm":
            normalise(x, weights["ln_1"], spec.eps, x.to(torch_dtype(spec.matmul)), weights["proj"][1], x)
            normalise(x, weights["ln_1"], spec.eps, x)
        elif stage == "mlp":
            converted(weights["mlp"][0], weights["mlp"][1], weights["mlp"][2], torch_dtype(spec.matmul))
        elif stage == "attention" and context.seq == 1 and isinstance(cache, DenseCache) and spec.dtype != "fp32":
            new = x.view(context.batch, 1, spec.heads, -1)
            _cudnn.close_cache(new.transpose(1, 2), cache, _cudnn.open_cache(new, new, cache)[1])
    return kernels


ATTENTION = StageFunction(attention, tunables=("backend",), takes_lengths=True)
IMPL = Impl(
    name="libs",
    dispatch=lambda stage, spec: IN_INT4 if spec.precision.is_int4 else _fp8.instead(IN_FP8, spec),
    check=check,
    fuse=fuse,
    functions={
        "layernorm": StageFunction(layernorm, takes_matmul=False),
        "qkv": StageFunction(qkv),
        "attention": ATTENTION,
        "proj": StageFunction(proj),
        "mlp": StageFunction(mlp),
    },
    triton_kernels=triton_kernels,
)
IN_FP8: Impl = _fp8.make("libs", LibraryKernels(ATTENTION), IMPL)
IN_INT4: Impl = Impl(
    name="libs",
    check=check,
    fuse=attention_alone,
    functions={**IMPL.functions, **_libs_int4.FUNCTIONS},
    precisions=INT4_PRECISIONS,
)
