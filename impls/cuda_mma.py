"""Hand-written CUDA with bf16 or fp16 operands for sm_80 and up: `cp.async`, `ldmatrix` and `mma.sync`."""

from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import Impl
from gpt2block.core.spec import Spec
from gpt2block.impls._portable_cuda import check_card, check_shape, stages_in

NATIVE = stages_in(
    "sm80",
    gemm_tunables=("block_m", "block_n", "block_k", "stages", "warps_m", "warps_n"),
    attention_tunables=("block_m", "block_n", "warps"),
)
layernorm, qkv, attention, proj, mlp = NATIVE.layernorm, NATIVE.qkv, NATIVE.attention, NATIVE.proj, NATIVE.mlp
# Only fp32 storage packs anything.
pack_qkv, pack_proj, pack_mlp = (function.pack for function in NATIVE.functions().values() if function.pack)


def check(stage: str, spec: Spec) -> None:
    check_card("cuda_mma", stage, spec, oldest=80)
    if spec.matmul not in ("bf16", "fp16"):
        other = "cuda_fp32" if spec.matmul == "fp32" else "impl=triton"
        raise Unsupported(f"cuda_mma multiplies in bf16 or fp16, not {spec.matmul}. Add matmul=fp16, or use {other}.")
    check_shape("cuda_mma", stage, spec, multiple=8)


IMPL = Impl(name="cuda_mma", check=check, functions=NATIVE.functions(), cuda_units=NATIVE.units)
