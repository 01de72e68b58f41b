"""The best Llama block that can be assembled from cuBLASLt and cuDNN, with Triton's fused operators between.

RMSNorm, qkv, RoPE, attention, proj, add + RMSNorm, gate and up, SwiGLU, += down
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.family import STEPS
from gpt2block.core.impl import Impl
from gpt2block.core.nvtx import in_range
from gpt2block.core.precision import FLOAT_PRECISIONS, FP8_PRECISIONS, INT4_PRECISIONS, torch_dtype
from gpt2block.core.spec import ForwardContext, Span, Spec, Weights
from gpt2block.impls import _libs_int4, libs
from gpt2block.impls._libs_fp8 import LibraryKernels
from gpt2block.impls._llama.composed import Fp8Linears, Linears, Stages
from gpt2block.impls._pytorch import reject_params, tf32_flags
from gpt2block.impls.triton.operators import TritonOperators
from gpt2block.native.triton_launch import compile_stage


class LibraryLinears:
    def pack(self, stage: str, weight: Tensor, bias: Tensor | None, spec: Spec) -> tuple[Tensor, Tensor | None]:
        operand = torch_dtype(spec.matmul)
        return weight.to(operand), None if bias is None else bias.to(operand)

    def apply(self, stage: str, x: Tensor, layer: Any, spec: Spec, residual: Tensor | None = None) -> Tensor:
        with tf32_flags(spec.matmul):
            out = F.linear(x.to(layer[0].dtype), *layer).to(x.dtype)
        return out if residual is None else torch.add(out, residual, out=out)


class Int4Linears:
    def pack(self, stage: str, weight: Tensor, bias: Tensor | None, spec: Spec) -> _libs_int4.Layer:
        return _libs_int4.pack(weight, bias)

    def apply(self, stage: str, x: Tensor, layer: Any, spec: Spec, residual: Tensor | None = None) -> Tensor:
        return _libs_int4.linear(x, layer, residual)


def linears(spec: Spec) -> Linears:
    if spec.precision.is_int4:
        return Int4Linears()
    return Fp8Linears(LibraryKernels(libs.ATTENTION)) if spec.precision.is_fp8 else LibraryLinears()


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps != STEPS[3:] or spec.matmul != spec.dtype:
        return libs.attention_alone(steps, weights, spec)
    reject_params(steps, spec)
    proj, (norm_weight,) = weights["proj"], weights["ln_2"]
    gate_and_up, (down, _) = weights.keep(STAGES.pack_mlp(*weights["mlp"], spec=spec))

    def mlp(normed: Tensor, residual: Tensor) -> Tensor:
        hidden = STAGES.hidden(normed, gate_and_up, spec)
        with tf32_flags(spec.matmul):
            return residual.addmm_(hidden, down.T)

    project = in_range(["proj"], lambda x: LibraryLinears().apply("proj", x, proj, spec), spec)
    add_and_norm = in_range(["layernorm"], STAGES.operators.add_rms_norm, spec)
    last = in_range(["mlp"], mlp, spec)

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        out = last(*add_and_norm(project(value), residual, norm_weight, spec.eps))
        return out, out

    return Span(steps, "libs", run)


def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
    if stage == "attention" or spec.precision.is_int4:
        return []
    return compile_stage(stage, IMPL.functions[spec.family.signatures[stage].function], spec, context)


STAGES = Stages(linears, TritonOperators())
IMPL = Impl(
    name="libs",
    check=libs.check,
    fuse=fuse,
    functions=STAGES.functions(libs.ATTENTION, dict.fromkeys(("qkv", "proj", "mlp"), ())),
    families=("llama",),
    precisions=(*FLOAT_PRECISIONS, *FP8_PRECISIONS, *INT4_PRECISIONS),
    triton_kernels=triton_kernels,
)
