"""Gives a rung the hooks of an implementation."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from gpt2block import catalog
from gpt2block.contract import Spec
from gpt2block.impls.ladder import plain_launch, rungs
from gpt2block.native.stages import NativeStages, Source

HERE = Path(__file__).parent


def hooks_of(name: str) -> Any:
    catalog.require("rung", name, rungs.names())
    own = [rung for rung in rungs.RUNGS if rung.name == name]

    def variant(stage: str, spec: Spec) -> str | None:
        """The planner asks this before `check`, and a production kernel's own check knows nothing of the rung."""
        rung = rungs.covering(name, stage, spec)
        return None if rung.plain_launch else rung.impl

    def check(stage: str, spec: Spec) -> None:
        rungs.covering(name, stage, spec)

    if own[0].plain_launch:
        module = plain_launch.fused() if own[0].impl == "fused" else plain_launch.cuda()
        module.variant, module.check = variant, check
        return module

    sources = {stage: Source([HERE / rung.source]) for rung in own if rung.source for stage in rung.stages}
    native = NativeStages(**sources)
    functions = {stage: unpadded(native) if stage == "attention" else getattr(native, stage) for stage in sources}
    return SimpleNamespace(variant=variant, check=check, units=native.units, **functions)


def unpadded(native: NativeStages) -> Callable[..., Tensor]:
    """Declares no keyword, so that the block refuses whatever the kernel would ignore."""

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
        return native.attention(q, k, v, causal, scale)

    return attention
