"""Every rung, and the cases that it covers."""

from dataclasses import dataclass

from gpt2block.core.errors import Unsupported, require_choice
from gpt2block.core.family import STAGES
from gpt2block.core.spec import Spec

GEMMS, ATTENTION, LAYERNORM = ("qkv", "proj", "mlp"), ("attention",), ("layernorm",)
ANY_TYPE, FP32, SIXTEEN_BIT = ("bf16", "fp16", "fp32"), ("fp32",), ("bf16", "fp16")
ANY_CARD, AMPERE_UP, HOPPER = range(75, 1000), range(80, 1000), range(90, 91)
HEAD_SIZE = 64  # of every GPT-2


@dataclass(frozen=True)
class Rung:
    """It has a `source` in this folder, or is the production kernel of `impl`, or else members.py builds it.

    A name can recur for another stage.
    """

    name: str
    stages: tuple[str, ...]
    source: str | None = None
    impl: str | None = None
    dtypes: tuple[str, ...] = ANY_TYPE
    archs: range = ANY_CARD
    multiple: int = 1  # what the widths must be multiples of


RUNGS = (
    Rung("naive", GEMMS, "gemm/naive.cu"),
    Rung("coalesced", GEMMS, "gemm/coalesced.cu"),
    Rung("shared", GEMMS, "gemm/shared.cu"),
    Rung("registers", GEMMS, "gemm/registers.cu"),
    Rung("vectors", GEMMS, "gemm/vectors.cu", multiple=4),
    Rung("pipeline", GEMMS, impl="cuda_fp32", dtypes=FP32, multiple=4),
    Rung("wmma", GEMMS, "gemm/wmma.cu", dtypes=SIXTEEN_BIT, archs=AMPERE_UP, multiple=8),
    Rung("mma", GEMMS, impl="cuda_mma", dtypes=SIXTEEN_BIT, archs=AMPERE_UP, multiple=8),
    Rung("wgmma", GEMMS, "gemm/wgmma.cu", dtypes=SIXTEEN_BIT, archs=HOPPER, multiple=64),
    Rung("persistent", GEMMS, impl="cuda", dtypes=SIXTEEN_BIT, archs=HOPPER, multiple=64),
    Rung("scores", ATTENTION, "attention/scores.cu"),
    Rung("online", ATTENTION, "attention/online.cu"),
    Rung("mma", ATTENTION, impl="cuda_mma", dtypes=SIXTEEN_BIT, archs=AMPERE_UP),
    Rung("wgmma", ATTENTION, impl="cuda", dtypes=SIXTEEN_BIT, archs=HOPPER),
    Rung("thread", LAYERNORM, "layernorm/thread.cu"),
    Rung("warp", LAYERNORM, "layernorm/warp.cu"),
    Rung("vectors", LAYERNORM, impl="cuda", multiple=8),
    Rung("epilogues", STAGES, dtypes=SIXTEEN_BIT, archs=HOPPER, multiple=64),
    Rung("folded", STAGES, dtypes=SIXTEEN_BIT, archs=HOPPER, multiple=64),
    Rung("dependent", STAGES, impl="fused", dtypes=SIXTEEN_BIT, archs=HOPPER, multiple=64),
)


def find(name: str, stage: str) -> Rung:
    """Raises Unsupported if no rung of this name runs the stage."""
    require_choice("stage", stage, STAGES)
    by_name = {rung.name: rung for rung in RUNGS if stage in rung.stages}
    if name not in by_name:
        raise Unsupported(f"ladder.{name} is not a rung of {stage}. Choose from ladder.{', ladder.'.join(by_name)}.")
    return by_name[name]


def covering(name: str, stage: str, spec: Spec) -> Rung:
    """Raises Unsupported unless the rung covers this card, precision and shape."""
    rung = find(name, stage)
    instead = f"Use {stage}=eager."
    if spec.arch is None or spec.arch not in rung.archs:
        needed = "a Hopper GPU (sm_90)" if rung.archs == HOPPER else f"an NVIDIA GPU from sm_{rung.archs[0]} up"
        raise Unsupported(f"ladder.{name} needs {needed}, and this is {spec.where}. {instead}")
    if spec.dtype not in rung.dtypes:
        raise Unsupported(f"ladder.{name} does not run in {spec.dtype}. Use dtype={' or dtype='.join(rung.dtypes)}.")
    if spec.matmul != spec.dtype and stage != "layernorm":
        raise Unsupported(f"ladder.{name} multiplies in the storage type. Use matmul={spec.dtype}.")
    if stage == "attention" and spec.head_dim != HEAD_SIZE:
        raise Unsupported(f"ladder.{name} needs a head size of {HEAD_SIZE}, not {spec.head_dim}. {instead}")
    sizes = {"a width": spec.width}
    if stage == "mlp" or rung.stages == STAGES:
        sizes["an MLP width"] = spec.inner
    for what, size in sizes.items():
        if size % rung.multiple:
            raise Unsupported(
                f"ladder.{name} needs {what} that is a multiple of {rung.multiple}, not {size}. {instead}"
            )
    return rung
