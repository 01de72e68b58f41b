"""Hand-written CUDA in bf16 and fp16 for sm_80 and up: `cp.async`, `ldmatrix` and `mma.sync`."""

from pathlib import Path

from gpt2block.contract import Spec, Unsupported
from gpt2block.impls._portable_cuda import check_card, check_shape, stages_in

STAGES = stages_in(
    Path(__file__).parent,
    gemm_tunables=("block_m", "block_n", "block_k", "stages", "warps_m", "warps_n"),
    attention_tunables=("block_m", "block_n", "warps"),
)
layernorm, qkv, attention, proj, mlp = STAGES.layernorm, STAGES.qkv, STAGES.attention, STAGES.proj, STAGES.mlp
units = STAGES.units


def check(stage: str, spec: Spec) -> None:
    check_card("cuda_mma", stage, spec, oldest=80)
    if spec.dtype == "fp32":
        raise Unsupported("cuda_mma runs in dtype=bf16 or dtype=fp16, not fp32. For fp32, use cuda_fp32.")
    check_shape("cuda_mma", stage, spec, multiple=8)
