"""Hand-written CUDA in exact fp32 for sm_75 and up. It uses no tensor cores, since they round their operands."""

from pathlib import Path

from gpt2block.contract import Spec, Unsupported
from gpt2block.impls._portable_cuda import check_card, check_shape, stages_in

STAGES = stages_in(
    Path(__file__).parent,
    gemm_tunables=("block_m", "block_n", "block_k", "stages"),
    attention_tunables=("block_m", "block_n"),
)
layernorm, qkv, attention, proj, mlp = STAGES.layernorm, STAGES.qkv, STAGES.attention, STAGES.proj, STAGES.mlp
units = STAGES.units


def check(stage: str, spec: Spec) -> None:
    check_card("cuda_fp32", stage, spec, oldest=75)
    if spec.dtype != "fp32":
        raise Unsupported(f"cuda_fp32 runs in dtype=fp32, not {spec.dtype}. For {spec.dtype}, use cuda_mma.")
    if spec.matmul != "fp32" and stage != "layernorm":
        other = "cuda_mma" if spec.matmul == "fp16" else "impl=triton"
        raise Unsupported(f"cuda_fp32's {stage} multiplies in exact fp32. For matmul={spec.matmul}, use {other}.")
    check_shape("cuda_fp32", stage, spec, multiple=4)
