"""Hand-written CUDA, one stage at a time. These are the Hopper kernels; other cases go to a sibling."""

from pathlib import Path

from gpt2block.contract import Spec
from gpt2block.impls._portable_cuda import LAYERNORM, check_card, check_shape
from gpt2block.impls.cuda.bounded import with_bounds
from gpt2block.native.stages import NativeStages, Source

BOUNDED = "cuda_mma"
HERE = Path(__file__).parent
HOPPER, SLAB = 90, 64  # the Hopper kernels take sums and heads in slabs of 64
GEMM_TUNABLES = ("block_m", "block_n", "teams", "multicast")
RESIDUAL_TUNABLES = (*GEMM_TUNABLES, "split_k")

STAGES = NativeStages(
    layernorm=LAYERNORM,
    qkv=Source([HERE / "qkv.cu"], GEMM_TUNABLES),
    attention=Source([HERE / "attention.cu"], ("cluster",)),
    proj=Source([HERE / "proj.cu"], RESIDUAL_TUNABLES),
    mlp=Source([HERE / "mlp.cu", HERE / "mlp_out.cu"], RESIDUAL_TUNABLES),
)
layernorm, qkv, proj, mlp = STAGES.layernorm, STAGES.qkv, STAGES.proj, STAGES.mlp
attention = with_bounds(STAGES.attention)
pack_qkv, pack_proj, pack_mlp = STAGES.pack_qkv, STAGES.pack_proj, STAGES.pack_mlp
units = STAGES.units


def hopper_covers(stage: str, spec: Spec) -> bool:
    if spec.arch != HOPPER or spec.dtype == "fp32":
        return False
    if stage == "attention":
        return spec.head_dim == SLAB
    return spec.width % SLAB == 0 and (stage != "mlp" or spec.inner % SLAB == 0)


def variant(stage: str, spec: Spec) -> str | None:
    if spec.arch is None or stage == "layernorm" or hopper_covers(stage, spec):
        return None
    return "cuda_mma" if spec.matmul in ("bf16", "fp16") else "cuda_fp32"


def check(stage: str, spec: Spec) -> None:
    check_card("cuda", stage, spec, oldest=75)
    check_shape("cuda", stage, spec, multiple=8)
