"""A rung as one file that a user can edit and swap in."""

from pathlib import Path

from gpt2block.contract import STAGES
from gpt2block.impls.ladder import rungs
from gpt2block.native.bundle import bundle

HERE = Path(__file__).parent


def starter(rung: str, stage: str) -> str:
    """CUDA source in the `extern "C"` form. Apart from the compiler's own headers, it includes only <gpt2block.h>.

    `rung` is a name such as `naive` or `ladder.naive`. Raises a ValueError that says why, if there is no such file.
    """
    found = rungs.find(rung.removeprefix("ladder."), stage)
    if found.stages == STAGES:
        choices = ", ".join(f"ladder.{other.name}" for other in rungs.RUNGS if other.source and stage in other.stages)
        raise ValueError(f"ladder.{found.name} is a way to run the whole block, not one kernel. Start from {choices}.")
    if (found.impl, stage) == ("cuda", "mlp"):
        raise ValueError(f"ladder.{found.name}'s mlp is two sources. Start from its qkv, or from ladder.wgmma's mlp.")
    return bundle(HERE / found.source if found.source else HERE.parent / f"{found.impl}/{stage}.cu")
