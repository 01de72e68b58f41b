"""What the profiled worker and the readers of its trace agree on: the names of ranges and of kernels.

Each variant has a range under its own name. Inside it come one call with its stages in ranges, and then, for a
timeline, the calls that the timing used. A graph's replay has no ranges, so its kernels are matched with that one call.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpt2block.core.family import STAGES
from gpt2block.core.span import TileRun
from gpt2block.results.run import Method

BY_STAGE, STEADY = "one call, by stage", "steady state"
BRACKETED = re.compile(r"<[^<>()]*>|\([^<>()]*\)")
WRAPPED = re.compile(r"cutlass::Kernel2?<(\w+)>")  # the argument is the kernel's real name
OPERATION = re.compile(r"CUDAFunctor_(\w+)|(\w+?)(?:CUDAKernelImpl|_kernel_cuda)")  # of PyTorch's generic kernels


@dataclass(frozen=True)
class Capture:
    """What one variant did under the profiler."""

    name: str
    mode: Method
    batches: int
    calls: int  # in a batch
    kernel_stages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # as in `Span`
    tiles: tuple[TileRun, ...] = ()  # of one batch, under profile=tiles


def literal(path: Path) -> str:
    """Both Nsight tools expand macros such as %p in the name of their report."""
    return str(path.absolute()).replace("%", "%%")


def label(name: str) -> str:
    """The name of a variant's range. ncu's export and PyTorch's ranges give a meaning to these characters."""
    return re.sub(r'[:"{}]', "_", name)


def stages_in(ranges: Iterable[str]) -> tuple[str, ...]:
    """The stages of the last of these ranges that is named after any, or else all of them."""
    named = [stages for name in ranges if set(stages := tuple(name.split("+"))) <= set(STAGES)]
    return named[-1] if named else STAGES


def short(name: str) -> str:
    """A demangled name without its return type, namespaces, template arguments and parameters."""
    if wrapped := WRAPPED.search(name):
        return wrapped[1]
    bare, found = name, 1
    while found:
        bare, found = BRACKETED.subn("", bare)
    base = re.split("[<(]", bare)[0].strip().removeprefix("void ").rpartition("::")[2] or name
    if "elementwise_kernel" in base and (operation := OPERATION.search(name)):
        return f"elementwise {(operation[1] or operation[2]).lower()}"
    return base
