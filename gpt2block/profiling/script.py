"""What the profiled process and the readers of its trace agree on. Importing this does not import PyTorch.

Each contender has a range under its own name. Inside it come one call with its stages in ranges, and then, for a
timeline, the laps that the timing used. A graph's replay has no ranges, so its kernels are matched with that one call.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2block.contract import STAGES, TileRun
from gpt2block.job import Job
from gpt2block.result import Method

BY_STAGE, STEADY = "one call, by stage", "steady state"


class ProfileError(RuntimeError):
    """There is no profile to show. The message says why, and what to do about it."""


@dataclass(frozen=True)
class Order:
    job: Job  # with only the contenders that passed
    folder: Path
    limit: float  # seconds
    target: str = "gpt2block.profiling.target"  # the module whose `perform(order, acts)` the profiler watches
    cast: Any = None  # who performs, where the job does not say


@dataclass(frozen=True)
class Act:
    """What one contender did under the profiler."""

    name: str
    mode: Method
    laps: int
    calls: int  # in a lap
    kernels: Mapping[str, tuple[str, ...]]  # as in `Span`
    tiles: tuple[TileRun, ...] = ()  # of one lap, under profile=tiles


def label(name: str) -> str:
    """The name of a contender's range. ncu's export and PyTorch's ranges give a meaning to these characters."""
    return re.sub(r'[:"{}]', "_", name)


def stages_in(ranges: Iterable[str]) -> tuple[str, ...]:
    """The stages of the last of these ranges that is named after any, or else all of them."""
    named = [stages for name in ranges if set(stages := tuple(name.split("+"))) <= set(STAGES)]
    return named[-1] if named else STAGES
