"""Hand-written CUDA, one stage at a time. These are the kernels of `csrc/sm90`, and other cases go to a backend."""

import functools
from dataclasses import replace

from gpt2block.core.impl import Impl
from gpt2block.core.spec import Spec
from gpt2block.impls import cuda_fp32, cuda_mma
from gpt2block.impls._hopper_cache import attend_and_append
from gpt2block.impls._portable_cuda import CSRC, LAYERNORM, check_card, check_shape
from gpt2block.native.stages import NativeStages, StageSource

HOPPER = 90
TILE_K = 64  # the Hopper kernels take K, and heads, in tiles of this many elements
GEMM_TUNABLES = ("block_m", "block_n", "teams", "multicast")
RESIDUAL_TUNABLES = (*GEMM_TUNABLES, "split_k")
SOURCES = {
    "layernorm": LAYERNORM,
    "qkv": StageSource([CSRC / "sm90/qkv.cu"], GEMM_TUNABLES),
    "attention": StageSource([CSRC / "sm90/attention.cu"], ("cluster",)),
    "proj": StageSource([CSRC / "sm90/proj.cu"], RESIDUAL_TUNABLES),
    "mlp": StageSource([CSRC / "sm90/mlp.cu", CSRC / "sm90/mlp_out.cu"], RESIDUAL_TUNABLES),
}


def hopper_covers(stage: str, spec: Spec) -> bool:
    if spec.arch != HOPPER or spec.dtype == "fp32":
        return False
    if stage == "attention":
        return spec.head_dim == TILE_K
    return spec.width % TILE_K == 0 and (stage != "mlp" or spec.inner % TILE_K == 0)


def dispatch(stage: str, spec: Spec) -> Impl | None:
    if spec.arch is None or stage == "layernorm" or hopper_covers(stage, spec):
        return None
    return cuda_mma.IMPL if spec.matmul in ("bf16", "fp16") else cuda_fp32.IMPL


def check(stage: str, spec: Spec) -> None:
    check_card("cuda", stage, spec, oldest=75)
    check_shape("cuda", stage, spec, multiple=8)


def make(name: str, macros: tuple[str, ...] = ()) -> Impl:
    stages = NativeStages(SOURCES, macros)
    functions = stages.functions()
    functions["attention"] = replace(functions["attention"], with_cache=functools.partial(attend_and_append, stages))
    return Impl(name=name, dispatch=dispatch, check=check, functions=functions, cuda_units=stages.units)


IMPL = make("cuda")
layernorm, qkv, attention, proj, mlp = (function.call for function in IMPL.functions.values())
pack_qkv, pack_proj, pack_mlp = (function.pack for function in IMPL.functions.values() if function.pack)
