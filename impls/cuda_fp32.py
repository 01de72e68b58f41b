"""Hand-written CUDA in exact fp32 for sm_75 and up. It uses no tensor cores, since they round their operands."""

from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import Impl
from gpt2block.core.spec import Spec
from gpt2block.impls._portable_cuda import check_card, check_shape, stages_in

NATIVE = stages_in(
    "simt",
    gemm_tunables=("block_m", "block_n", "block_k", "stages"),
    attention_tunables=("block_m", "block_n"),
)
layernorm, qkv, attention, proj, mlp = NATIVE.layernorm, NATIVE.qkv, NATIVE.attention, NATIVE.proj, NATIVE.mlp


def check(stage: str, spec: Spec) -> None:
    check_card("cuda_fp32", stage, spec, oldest=75)
    if spec.dtype != "fp32":
        raise Unsupported(f"cuda_fp32 runs in dtype=fp32, not {spec.dtype}. For {spec.dtype}, use cuda_mma.")
    if spec.matmul != "fp32" and stage != "layernorm":
        other = "cuda_mma" if spec.matmul == "fp16" else "impl=triton"
        raise Unsupported(f"cuda_fp32's {stage} multiplies in exact fp32. For matmul={spec.matmul}, use {other}.")
    check_shape("cuda_fp32", stage, spec, multiple=4)


IMPL = Impl(name="cuda_fp32", check=check, functions=NATIVE.functions(), cuda_units=NATIVE.units)
