"""What the CUDA implementations share: where their sources lie, and the cards and shapes that they cover."""

from collections.abc import Sequence
from pathlib import Path

from gpt2block.core.errors import Unsupported
from gpt2block.core.spec import Spec
from gpt2block.native.stages import NativeStages, StageSource

CSRC = Path(__file__).with_name("csrc")
LAYERNORM = StageSource([CSRC / "common/layernorm.cu"], ("warps",))
LAYERNORM_MULTIPLE = 8
LARGEST_HEAD = 128


def stages_in(folder: str, gemm_tunables: Sequence[str], attention_tunables: Sequence[str]) -> NativeStages:
    gemms = {stage: StageSource([CSRC / folder / f"{stage}.cu"], gemm_tunables) for stage in ("qkv", "proj", "mlp")}
    attention = StageSource([CSRC / folder / "attention.cu"], attention_tunables)
    return NativeStages({"layernorm": LAYERNORM, "attention": attention, **gemms})


def check_card(name: str, stage: str, spec: Spec, oldest: int) -> None:
    if spec.arch is None or spec.arch < oldest:
        raise Unsupported(
            f"{name} needs an NVIDIA GPU from sm_{oldest} up, and this is {spec.where}. "
            f"Use impl=eager, or {stage}=eager if that stage alone is swapped."
        )


def check_shape(name: str, stage: str, spec: Spec, multiple: int) -> None:
    """The kernels move 16 bytes at a time, which is `multiple` elements."""
    sizes = {"head size": spec.head_dim} if stage == "attention" else {"width": spec.width}
    if stage == "mlp":
        sizes["MLP width"] = spec.inner
    if stage in ("qkv", "proj"):
        sizes["width of all KV heads"] = spec.kv_width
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
