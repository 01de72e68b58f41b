"""A Llama block in Triton: the GEMM and attention of `impls/triton`, with its fused operators between."""

from typing import Any

from torch import Tensor

from gpt2block.core.impl import Impl
from gpt2block.core.precision import FLOAT_PRECISIONS, FP8_PRECISIONS, INT4_PRECISIONS
from gpt2block.core.spec import ForwardContext, Spec
from gpt2block.impls import triton as stages
from gpt2block.impls._llama.composed import Fp8Linears, Linears, Stages, bias_or_zeros
from gpt2block.impls.triton.fp8 import TritonKernels
from gpt2block.impls.triton.gemm import linear
from gpt2block.impls.triton.layer import Layer, pack
from gpt2block.impls.triton.operators import TritonOperators
from gpt2block.native.triton_launch import compile_stage


class TritonLinears:
    def pack(self, stage: str, weight: Tensor, bias: Tensor | None, spec: Spec) -> Layer:
        return pack(weight.T, bias_or_zeros(weight, bias), spec.matmul)

    def apply(self, stage: str, x: Tensor, layer: Layer, spec: Spec, residual: Tensor | None = None) -> Tensor:
        return linear(x, layer, residual, **spec.tunables(stage))


def linears(spec: Spec) -> Linears:
    return Fp8Linears(TritonKernels()) if spec.precision.is_fp8 else TritonLinears()


def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
    return compile_stage(stage, IMPL.functions[spec.family.signatures[stage].function], spec, context)


FUNCTIONS = Stages(linears, TritonOperators()).functions(
    stages.FUNCTIONS["attention"], dict.fromkeys(("qkv", "proj", "mlp")), reads_matrices=False
)
IMPL = Impl(
    name="triton",
    check=stages.check,
    functions=FUNCTIONS,
    families=("llama",),
    precisions=(*FLOAT_PRECISIONS, *FP8_PRECISIONS, *INT4_PRECISIONS),
    triton_kernels=triton_kernels,
)
