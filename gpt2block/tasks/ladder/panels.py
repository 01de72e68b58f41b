"""Turns a ladder's result into the figures that its table and its chart show."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block.core.family import STEPS, first_step
from gpt2block.profiling import ncu
from gpt2block.results import roofline
from gpt2block.results.job import Job
from gpt2block.results.result import Result
from gpt2block.results.run import Run, Time, Verdict
from gpt2block.results.stats import SpeedUp, between
from gpt2block.tasks.ladder import ladders
from gpt2block.tasks.ladder.ladders import COPY, Ladder, LadderStep


@dataclass(frozen=True)
class CounterChange:
    """A step's counter, on the rung below and on its own. None where it was not collected."""

    counter: ladders.Counter
    before: float | None
    after: float | None


@dataclass(frozen=True)
class RungResult:
    """A rung, or the library, on one stage. It has a time only if it passed."""

    name: str
    idea: str
    verdict: Verdict
    time: Time | None
    gain: SpeedUp | None = None  # over the rung below
    moved: CounterChange | None = None


@dataclass(frozen=True)
class Panel:
    """The whole ladder on one stage."""

    stage: str | None  # None for the whole block
    rungs: tuple[RungResult, ...]
    library: RungResult
    work: roofline.Work
    roofline_us: float | None

    @property
    def title(self) -> str:
        return self.stage or "whole block"

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.work.flops else "GB/s"

    def rate(self, us: float) -> float:
        return self.work.flops / us / 1e6 if self.work.flops else self.work.bytes / us / 1e3

    def of_library(self, time: Time) -> float | None:
        return self.library.time.median_us / time.median_us if self.library.time else None

    def of_roofline(self, time: Time) -> float | None:
        return self.roofline_us / time.median_us if self.roofline_us else None


@dataclass(frozen=True)
class LadderResult:
    ladder: Ladder
    result: Result
    panels: tuple[Panel, ...]


def ladder_result(
    ladder: Ladder, job: Job, result: Result, copy: Time | None = None, table: Sequence[ncu.Row] = ()
) -> LadderResult:
    """`copy` is for a ladder without a library, and `table` is Nsight Compute's."""
    runs = {run.name: run for run in result.runs}

    def panel(stage: str | None) -> Panel:
        steps = (first_step(stage),) if stage else STEPS
        work = roofline.work(steps, job.case, job.model)
        rungs: list[RungResult] = []
        for below, step in zip((None, *ladder.steps), ladder.steps, strict=False):
            run = runs[step.variant.name]
            time = run.plain_call if step.plain_calls else time_of(run, steps)
            gain = between(time, rungs[-1].time) if below else None
            rungs.append(RungResult(step.name, step.idea, run.verdict, time, gain, moved(step, below, stage)))
        if ladder.library:
            run = runs[ladder.library.name]
            library = RungResult(run.name, "", run.verdict, time_of(run, steps))
        else:
            library = RungResult(COPY, "", "pass" if copy else "error", copy)
        return Panel(stage, tuple(rungs), library, work, work.roofline_us(job.peak) if job.peak else None)

    def moved(step: LadderStep, below: LadderStep | None, stage: str | None) -> CounterChange | None:
        if not (table and below and step.counter and runs[step.variant.name].verdict == "pass"):
            return None
        before, after = (ladders.total(step.counter, table, s.variant.name, stage) for s in (below, step))
        return CounterChange(step.counter, before, after)

    return LadderResult(ladder, result, tuple(panel(stage) for stage in ladder.stages or (None,)))


def time_of(run: Run, steps: tuple[str, ...]) -> Time | None:
    """In a CUDA graph. Where none could capture a run, its time is the host's and cannot stand beside the others."""
    if run.timing != "graph":
        return None
    return run.time if steps == STEPS else next((span.time for span in run.spans if span.steps == steps), None)
