"""The rungs from a naive kernel to ours. Each is an implementation of its own, named as in `qkv=ladder.naive`."""

from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.core.family import STAGES
from gpt2block.core.impl import Impl, ImplGroup
from gpt2block.impls.ladder import rungs
from gpt2block.native.bundle import bundle

CSRC = Path(__file__).parents[1] / "csrc"
FOLDERS = {"cuda_fp32": "simt", "cuda_mma": "sm80", "cuda": "sm90"}


def load(name: str) -> Impl:
    from gpt2block.impls.ladder.members import member  # imports PyTorch

    return member(name)


def starter(name: str, stage: str) -> str:
    """CUDA source in the `extern "C"` form. Apart from the compiler's own headers, it includes only <gpt2block.h>."""
    rung = rungs.find(name, stage)
    if rung.stages == STAGES:
        choices = ", ".join(f"ladder.{other.name}" for other in rungs.RUNGS if other.source and stage in other.stages)
        raise UsageError(f"ladder.{name} is a way to run the whole block, not one kernel. Start from {choices}.")
    if (rung.impl, stage) == ("cuda", "mlp"):
        raise UsageError(f"ladder.{name}'s mlp is two sources. Start from its qkv, or from ladder.wgmma's mlp.")
    if rung.source:
        return bundle(Path(__file__).parent / rung.source)
    folder = "common" if stage == "layernorm" else FOLDERS[str(rung.impl)]
    return bundle(CSRC / folder / f"{stage}.cu")


GROUP = ImplGroup(members=list(dict.fromkeys(rung.name for rung in rungs.RUNGS)), load=load, starter=starter)
