"""The candidate's counters beside a baseline's, stage by stage, with the largest differences first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from gpt2block.core.family import STEPS, stage_of, stages_of
from gpt2block.results.result import Result
from gpt2block.results.run import Counters, Run

Kernels = Sequence[Counters]
Unit = Literal["us", "bytes", "count", "percent"]

TOP_STALLS = 2  # of either side
STALL_FLOOR = 20


@dataclass(frozen=True)
class Measure:
    title: str
    field: str  # of `Counters`
    unit: Unit
    over_kernels: Literal["sum", "mean", "longest"]  # a mean is weighted by time
    floor: float  # added to both sides before they are divided, so that 3 against 0 is no large difference
    floor_per_us: float = 0


MEASURES = (
    Measure("DRAM traffic", "dram_bytes", "bytes", "sum", floor=1e6),
    Measure("L2 traffic", "l2_bytes", "bytes", "sum", floor=1e6),
    Measure("tensor cores busy", "tensor_pct", "percent", "mean", floor=2),
    Measure("occupancy", "occupancy_pct", "percent", "mean", floor=20),
    Measure("instructions", "instructions", "count", "sum", floor=1e5),
    Measure("CTAs", "ctas", "count", "longest", floor=132),
    Measure("registers", "registers", "count", "longest", floor=64),
    Measure("spills", "local_bytes", "bytes", "sum", floor=1e6),
    Measure("bank conflicts", "bank_conflicts", "count", "sum", floor=1e3, floor_per_us=1e4),
)


@dataclass(frozen=True)
class Difference:
    title: str
    unit: Unit
    ours: float
    theirs: float
    floor: float = 1

    @property
    def size(self) -> float:
        return abs(math.log(abs(self.ours) + self.floor) - math.log(abs(self.theirs) + self.floor))


@dataclass(frozen=True)
class StageComparison:
    """Of the fewest consecutive steps that no kernel on either side reaches out of."""

    steps: tuple[str, ...]
    ours: Kernels
    theirs: Kernels

    @property
    def title(self) -> str:
        """The two LayerNorms have one stage's name, so one that stands alone goes by its step."""
        if self.steps == STEPS:
            return "whole block"
        return self.steps[0] if len(self.steps) == 1 else "+".join(stages_of(self.steps))

    @property
    def time(self) -> Difference:
        return Difference("time", "us", duration(self.ours), duration(self.theirs))

    @property
    def lost_us(self) -> float:
        return self.time.ours - self.time.theirs

    @property
    def differences(self) -> list[Difference]:
        """The time, and then whatever both sides measured."""
        found = [Difference("kernels", "count", len(self.ours), len(self.theirs)), *self._stalls()]
        for measure in MEASURES:
            ours, theirs = combined(measure, self.ours), combined(measure, self.theirs)
            if ours is not None and theirs is not None:
                floor = measure.floor + measure.floor_per_us * max(self.time.ours, self.time.theirs, 0)
                found.append(Difference(measure.title, measure.unit, ours, theirs, floor))
        return [self.time, *sorted(found, key=lambda difference: -difference.size)]

    def _stalls(self) -> Iterator[Difference]:
        ours, theirs = stalls(self.ours), stalls(self.theirs)
        if ours and theirs:
            for name in dict.fromkeys([*list(ours)[:TOP_STALLS], *list(theirs)[:TOP_STALLS]]):
                yield Difference(f"{name} stalls", "percent", ours.get(name, 0), theirs.get(name, 0), STALL_FLOOR)


def baselines(result: Result) -> list[Run]:
    """Those that can be compared with the candidate, from the fastest down."""
    counted = [run for run in result.main_runs[1:] if run.counters and result.candidate.counters]
    return sorted(counted, key=lambda run: run.median_us or math.inf)


def by_stage(candidate: Run, baseline: Run) -> list[StageComparison]:
    """The stage in which the candidate loses most time comes first."""
    sides = [list(placed(run.counters or ())) for run in (candidate, baseline)]
    cuts = [cut for cut in range(1, len(STEPS)) if all(divides(cut, side) for side in sides)]
    comparisons = []
    for start, end in pairwise([0, *cuts, len(STEPS)]):
        ours, theirs = ([kernel for kernel, steps in side if start <= steps.start < end] for side in sides)
        comparisons.append(StageComparison(STEPS[start:end], ours, theirs))
    return sorted(comparisons, key=lambda comparison: -comparison.lost_us)


def divides(cut: int, side: Sequence[tuple[Counters, range]]) -> bool:
    """No kernel lies across the cut, one starts at it, and one lies before it."""
    starts = [steps.start for _, steps in side]
    return cut in starts and min(starts) < cut and not any(steps.start < cut < steps.stop for _, steps in side)


def placed(kernels: Kernels) -> Iterator[tuple[Counters, range]]:
    """Each kernel with the indices of its steps. Its other stages, or the kernels before, tell the LayerNorms apart."""
    past_proj = False
    for kernel in kernels:
        stages = set(kernel.stages)
        past_proj = past_proj or "proj" in stages
        is_second = "qkv" not in stages and (past_proj or "mlp" in stages)
        other_norm = "ln_1" if is_second else "ln_2"
        own = [index for index, step in enumerate(STEPS) if stage_of(step) in stages and step != other_norm]
        yield kernel, range(own[0], own[-1] + 1) if own else range(len(STEPS))


def duration(kernels: Kernels) -> float:
    return sum(kernel.duration_us for kernel in kernels)


def longest(kernels: Kernels) -> Counters:
    return max(kernels, key=lambda kernel: kernel.duration_us)


def combined(measure: Measure, kernels: Kernels) -> float | None:
    values: list[float] = [getattr(kernel, measure.field) for kernel in kernels]
    if any(value is None for value in values):
        return None
    if measure.over_kernels == "longest":
        return values[kernels.index(longest(kernels))]
    return sum(values) if measure.over_kernels == "sum" else mean(values, kernels)


def mean(values: Sequence[float], kernels: Kernels) -> float:
    weighted = sum(value * kernel.duration_us for value, kernel in zip(values, kernels, strict=True))
    return weighted / (duration(kernels) or 1)


def stalls(kernels: Kernels) -> dict[str, float]:
    """The largest first."""
    names = dict.fromkeys(name for kernel in kernels for name in kernel.stalls)
    shares = {name: mean([kernel.stalls.get(name, 0) for kernel in kernels], kernels) for name in names}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
