"""Hand-written CUDA with bf16 or fp16 operands for sm_80 and up: `cp.async`, `ldmatrix` and `mma.sync`."""

from pathlib import Path

from gpt2block.contract import Spec, Unsupported
from gpt2block.impls._portable_cuda import check_card, check_shape, stages_in

STAGES = stages_in(
    Path(__file__).parent,
    gemm_tunables=("block_m", "block_n", "block_k", "stages", "warps_m", "warps_n"),
    attention_tunables=("block_m", "block_n", "warps"),
)
layernorm, qkv, attention, proj, mlp = STAGES.layernorm, STAGES.qkv, STAGES.attention, STAGES.proj, STAGES.mlp
pack_qkv, pack_proj, pack_mlp = STAGES.pack_qkv, STAGES.pack_proj, STAGES.pack_mlp  # only fp32 storage packs anything
units = STAGES.units


def check(stage: str, spec: Spec) -> None:
    check_card("cuda_mma", stage, spec, oldest=80)
    if spec.matmul not in ("bf16", "fp16"):
        other = "cuda_fp32" if spec.matmul == "fp32" else "impl=triton"
        raise Unsupported(f"cuda_mma multiplies in bf16 or fp16, not {spec.matmul}. Add matmul=fp16, or use {other}.")
    check_shape("cuda_mma", stage, spec, multiple=8)
