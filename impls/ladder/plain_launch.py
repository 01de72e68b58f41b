"""`cuda` and `fused` without programmatic dependent launch, so that the block's ladder can add it as a step.

Each is a second instance of the production module, which builds the same sources behind `plain_launch.cuh`.
"""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from gpt2block import catalog
from gpt2block.native import nvcc

HEADER = Path(__file__).with_suffix(".cuh")


class PlainUnit(nvcc.Unit):
    @property
    def flags(self) -> tuple[str, ...]:
        contents = nvcc.digest([HEADER.read_bytes()])  # the cache sees flags, but no header that they bring in
        return (*super().flags, f"--pre-include={HEADER}", f"-DGPT2_PLAIN_LAUNCH={contents}")


@functools.cache
def cuda() -> Any:
    module = second_instance("cuda")
    units = module.STAGES._units
    module.STAGES._units = lambda *case: [PlainUnit(**vars(unit)) for unit in units(*case)]
    return module


@functools.cache
def fused() -> Any:
    module = second_instance("fused")
    module.NAME, module.FALLBACK, module.Unit, module.cuda = "ladder.folded", "ladder.epilogues", PlainUnit, cuda()
    return module


def second_instance(name: str) -> Any:
    spec = catalog.load(name).__spec__
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
