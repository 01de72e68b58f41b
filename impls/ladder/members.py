"""Makes an `Impl` of each rung."""

import functools
from dataclasses import replace
from pathlib import Path

from gpt2block.core.impl import Impl
from gpt2block.core.spec import Spec
from gpt2block.impls import cuda, cuda_fp32, cuda_mma, fused
from gpt2block.impls._architectures import HOPPER
from gpt2block.impls.ladder import rungs
from gpt2block.native.stages import NativeStages, StageSource

PRODUCTION = {impl.name: impl for impl in (cuda_fp32.IMPL, cuda_mma.IMPL, cuda.IMPL, fused.IMPL)}
NO_PDL = replace(HOPPER, macros=("GPT2_DEPENDENT_LAUNCH=0",))  # so that the block's ladder can add PDL as a step
EPILOGUES = cuda.make("ladder.epilogues", NO_PDL)
WITHOUT_PDL = {"epilogues": EPILOGUES, "folded": fused.make("ladder.folded", EPILOGUES, NO_PDL)}


@functools.cache
def member(name: str) -> Impl:
    def dispatch(stage: str, spec: Spec) -> Impl | None:
        """Refuses in the rung's own words, before a production kernel that knows nothing of it is asked."""
        impl = rungs.covering(name, stage, spec).impl
        return PRODUCTION[impl] if impl else None

    if name in WITHOUT_PDL:
        return replace(WITHOUT_PDL[name], dispatch=dispatch)
    sources = {
        stage: StageSource([Path(__file__).parent / rung.source])
        for rung in rungs.RUNGS
        if rung.name == name and rung.source
        for stage in rung.stages
    }
    stages = NativeStages(sources)
    return Impl(
        name=f"ladder.{name}",
        dispatch=dispatch,
        functions=stages.functions(takes_lengths=False),
        cuda_units=stages.units,
    )
