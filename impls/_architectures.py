"""The architectures that have persistent kernels of their own, behind `cuda` and `fused`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpt2block.core.spec import Spec
from gpt2block.impls._portable_cuda import CSRC, LAYERNORM
from gpt2block.native.stages import StageSource

TILE_K = 64  # the kernels take K, and heads, in tiles of this many elements
HEAD_DIMS = (64, 128)  # that their attention can be built for


def head_macros(head_dim: int, group: int = 1) -> tuple[str, ...]:
    """None for GPT-2's sizes, whose build is then shared."""
    return (f"GPT2_HEAD_DIM={head_dim}",) * (head_dim != TILE_K) + (f"GPT2_KV_GROUP={group}",) * (group > 1)


@dataclass(frozen=True)
class Kernels:
    """One architecture's sources, and how they are built."""

    folder: Path
    archs: tuple[int, ...]
    gemm_tunables: tuple[str, ...]
    attention_tunables: tuple[str, ...] = ()
    macros: tuple[str, ...] = ()
    head_dims: tuple[int, ...] = (TILE_K,)
    has_megakernels: bool = False
    check_first: bool = False  # no such card has run them, so they are checked on first contact with one
    # Tunables that these kernels lack, or that lie below these values, go to the backend that serves other cards.
    defers_below: Mapping[str, int] | None = field(default=None, hash=False)

    @property
    def csrc(self) -> Path:
        return self.folder.parent

    @property
    def sources(self) -> dict[str, StageSource]:
        residual_tunables = (*self.gemm_tunables, "split_k")
        return {
            "layernorm": LAYERNORM,
            "qkv": StageSource([self.folder / "qkv.cu"], self.gemm_tunables),
            "attention": StageSource([self.folder / "attention.cu"], self.attention_tunables),
            "proj": StageSource([self.folder / "proj.cu"], residual_tunables),
            "mlp": StageSource([self.folder / "mlp.cu", self.folder / "mlp_out.cu"], residual_tunables),
        }

    def cover(self, stage: str, spec: Spec) -> bool:
        if spec.arch not in self.archs or spec.dtype == "fp32":
            return False
        if stage == "attention":
            return spec.head_dim in self.head_dims
        sizes = (spec.inner,) if stage == "mlp" else (spec.attention_width, spec.kv_width)
        return not any(size % TILE_K for size in (spec.width, *sizes))

    def defer(self, tunables: Mapping[str, object], known: StageSource) -> bool:
        if (least := self.defers_below) is None:
            return False
        return any(
            name not in known.tunables or (isinstance(value, int) and value < least.get(name, value))
            for name, value in tunables.items()
        )


HOPPER = Kernels(CSRC / "sm90", (90,), ("block_m", "block_n", "teams", "multicast"), ("cluster",), has_megakernels=True)
BLACKWELL = Kernels(
    CSRC / "sm100", (100, 103), ("block_m", "block_n"), check_first=True, defers_below={"block_m": 128, "block_n": 32}
)
