"""What `cuda_mma` and `cuda_fp32` share: their files, and the shapes that their kernels cover."""

from collections.abc import Sequence
from pathlib import Path

from gpt2block.contract import Spec, Unsupported
from gpt2block.native.stages import NativeStages, Source

LAYERNORM = Source([Path(__file__).parent / "cuda/layernorm.cu"], ("warps",))
LAYERNORM_MULTIPLE = 8
LARGEST_HEAD = 128


def stages_in(folder: Path, gemm_tunables: Sequence[str], attention_tunables: Sequence[str]) -> NativeStages:
    return NativeStages(
        layernorm=LAYERNORM,
        qkv=Source([folder / "qkv.cu"], gemm_tunables),
        attention=Source([folder / "attention.cu"], attention_tunables),
        proj=Source([folder / "proj.cu"], gemm_tunables),
        mlp=Source([folder / "mlp.cu"], gemm_tunables),
    )


def check_card(name: str, stage: str, spec: Spec, oldest: int) -> None:
    if spec.arch is None or spec.arch < oldest:
        found = "a CPU" if spec.arch is None else f"sm_{spec.arch}"
        raise Unsupported(
            f"{name} needs an NVIDIA GPU from sm_{oldest} up, and this is {found}. "
            f"Use impl=eager, or {stage}=eager if that stage alone is swapped."
        )


def check_shape(name: str, stage: str, spec: Spec, multiple: int) -> None:
    """The kernels move 16 bytes at a time, which is `multiple` elements."""
    sizes = {"head size": spec.head_dim} if stage == "attention" else {"width": spec.width}
    if stage == "mlp":
        sizes["MLP width"] = spec.inner
    if stage == "layernorm":
        multiple = LAYERNORM_MULTIPLE
    for what, size in sizes.items():
        if size % multiple:
            raise Unsupported(
                f"{name}'s {stage} needs a {what} that is a multiple of {multiple}, not {size}. Use {stage}=eager."
            )
    if stage == "attention" and spec.head_dim > LARGEST_HEAD:
        raise Unsupported(
            f"{name}'s attention takes a head size up to {LARGEST_HEAD}, not {spec.head_dim}. Use attention=eager."
        )
