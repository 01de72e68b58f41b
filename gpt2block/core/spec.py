"""What an implementation is told about a block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpt2block.core.family import Family, HFBlock, Hyperparameters
from gpt2block.core.precision import Precision

if TYPE_CHECKING:
    from torch import Tensor

LAUNCHES = ("auto", "chain", "single")

Params = Mapping[str, Mapping[str, Any]]  # tunables by stage
OpenRange = Callable[[str], AbstractContextManager[Any]]


@dataclass(frozen=True, kw_only=True)
class Spec(Hyperparameters):
    """Everything about a block that is fixed when it is built. Batch and sequence length are not."""

    family: Family
    precision: Precision
    causal: bool
    arch: int | None  # compute capability as in sm_90; None on a CPU
    launch: str = "auto"
    params: Params = field(default_factory=dict)
    open_range: OpenRange | None = None  # names a stage for a profiler, if one is listening
    trace_tiles: bool = False  # a megakernel keeps a record of its tiles

    @property
    def dtype(self) -> str:
        return self.precision.storage.name

    @property
    def matmul(self) -> str:
        return self.precision.operand.name

    @property
    def where(self) -> str:
        return "a CPU" if self.arch is None else f"sm_{self.arch}"

    def tunables(self, stage: str) -> Mapping[str, Any]:
        return self.params.get(stage, {})


@dataclass(frozen=True)
class Weights:
    """A Hugging Face block's parameters. `weights[step]` has them in the order that the stage function takes them."""

    source: HFBlock
    by_step: Mapping[str, tuple[Tensor, ...]]

    def __getitem__(self, step: str) -> tuple[Tensor, ...]:
        return self.by_step[step]
