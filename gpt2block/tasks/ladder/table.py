"""The figures of a measured ladder, as a table for the terminal and as CSV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Group
from rich.text import Text

from gpt2block.core.family import STEPS, first_step
from gpt2block.profiling import ncu
from gpt2block.profiling.capture import label, stages_in
from gpt2block.report.format import change, figure
from gpt2block.report.tables import time_cells, write_rows
from gpt2block.report.terminal.table import COLOURS, heading, legend_of, reason_line, roofline_meaning, spread, table_of
from gpt2block.results import roofline
from gpt2block.results.job import Job
from gpt2block.results.result import Result
from gpt2block.results.run import Run, Time, Verdict
from gpt2block.results.stats import SpeedUp, between
from gpt2block.tasks.ladder.ladders import Counter, Ladder

Table = Sequence[ncu.Row]  # Nsight Compute's, with a row for each kernel
PREFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


class CounterChange(NamedTuple):
    """A step's counter, on the rung below and on its own. None where it was not collected."""

    counter: Counter
    before: float | None
    after: float | None


@dataclass(frozen=True)
class RungResult:
    """A rung, or the library, on one stage. It has a time only if it passed."""

    name: str
    verdict: Verdict
    time: Time | None
    idea: str = ""
    gain: SpeedUp | None = None  # over the rung below
    moved: CounterChange | None = None


@dataclass(frozen=True)
class Panel:
    """The whole ladder on one stage."""

    title: str  # the stage
    rungs: tuple[RungResult, ...]
    library: RungResult
    work: roofline.Work
    roofline_us: float | None

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.work.flops else "GB/s"

    def rate(self, us: float) -> float:
        rates = self.work.rates(us, peak=None)
        return rates.tflops if self.work.flops else rates.gb_per_s

    def of_library(self, time: Time) -> float | None:
        return self.library.time.median_us / time.median_us if self.library.time else None

    def of_roofline(self, time: Time) -> float | None:
        return self.roofline_us / time.median_us if self.roofline_us else None


@dataclass(frozen=True)
class LadderResult:
    ladder: Ladder
    result: Result
    panels: tuple[Panel, ...]


def panel_of(ladder: Ladder, stage: str | None, job: Job, result: Result, copy: Time | None, table: Table) -> Panel:
    """`stage` is None for the whole block, and `copy` is the time to match for a ladder without a library."""
    runs = {run.name: run for run in result.runs}
    steps = (first_step(stage),) if stage else STEPS
    rungs: list[RungResult] = []
    for below, step in zip((None, *ladder.steps), ladder.steps, strict=False):
        run = runs[step.variant.name]
        time = run.plain_call if step.plain_calls else time_of(run, steps)
        gain = between(time, rungs[-1].time) if below else None
        moved = None
        if table and below and step.counter and run.verdict == "pass":
            before, after = (total(step.counter, table, rung.variant.name, stage) for rung in (below, step))
            moved = CounterChange(step.counter, before, after)
        rungs.append(RungResult(step.name, run.verdict, time, idea=step.idea, gain=gain, moved=moved))
    if ladder.library:
        run = runs[ladder.library.name]
        library = RungResult(run.name, run.verdict, time_of(run, steps))
    else:
        library = RungResult("copy", "pass" if copy else "error", copy)
    work = roofline.work(steps, job.case, job.model)
    roofline_us = work.roofline_us(job.peak) if job.peak else None
    return Panel(stage or "whole block", rungs=tuple(rungs), library=library, work=work, roofline_us=roofline_us)


def time_of(run: Run, steps: tuple[str, ...]) -> Time | None:
    """In a CUDA graph. Where none could capture a run, its time is the host's and cannot stand beside the others."""
    if run.timing != "graph":
        return None
    return run.time if steps == STEPS else next((span.time for span in run.spans if span.steps == steps), None)


def total(counter: Counter, table: Table, variant: str, stage: str | None) -> float | None:
    """Over a variant's kernels for `stage`, or all of them. Counts add up, and the others are weighted by time."""
    ranges = ((row, ncu.ranges_of(row)) for row in table)
    rows = [row for row, names in ranges if label(variant) in names and stage in (None, *stages_in(names))]
    if counter.metric is None:
        return len(rows) or None
    pairs = [(ncu.number(row, counter.metric), ncu.number(row, ncu.DURATION)) for row in rows]
    known = [(value, time) for value, time in pairs if value is not None and time]
    if not rows or len(known) < len(rows):
        return None
    if counter.kind == "count":
        return sum(value for value, _ in known)
    return sum(value * time for value, time in known) / sum(time for _, time in known)


def render(measured: LadderResult, width: int) -> Group:
    first = measured.panels[0]
    peak = measured.result.device.peak
    rows = []
    for panel in measured.panels:
        rows.append({"": Text(panel.title, "bold")})
        rows += [cells(panel, rung) for rung in (*panel.rungs, panel.library)]
    wanted = ("", "adds", "verdict", "µs", "±", "step", first.unit, "library", "roofline", "counter")
    left = ("", "adds", "verdict", "counter")
    dispensable = ("adds", "±", first.unit, "roofline")
    table = table_of(rows, wanted, left, wrapping=("counter",), dispensable=dispensable, width=width)

    legend = {
        "µs ±": "device time in a CUDA graph: median, 95% interval",
        "step": "against the rung before",
        "library": f"share of the speed of {first.library.name}",
        "roofline": roofline_meaning(peak) if peak else "",
        "counter": "on the rung before → on this one, over the kernels of one block",
    }
    shown = {term: meaning for term, meaning in legend.items() if any(row.get(term.split()[0]) for row in rows)}
    title = Text(f"\n{measured.ladder.title}, rung by rung", "bold")
    return Group(title, heading(measured.result), table, *legend_of(shown), *notes(measured))


def cells(panel: Panel, rung: RungResult) -> dict[str, Text]:
    texts = {"adds": rung.idea, "step": change(rung.gain) if rung.gain else ""}
    if time := rung.time:
        texts |= {
            "µs": figure(time.median_us),
            "±": spread(time),
            panel.unit: figure(panel.rate(time.median_us)),
            "library": percent(panel.of_library(time)),
            "roofline": percent(panel.of_roofline(time)),
        }
    if rung.moved:
        texts["counter"] = movement(rung.moved)
    row = {column: Text(text) for column, text in texts.items()}
    return {"": Text(f"  {rung.name}"), "verdict": Text(rung.verdict, COLOURS[rung.verdict]), **row}


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def movement(moved: CounterChange) -> str:
    def spelled(value: float | None) -> str:
        if value is None:
            return "not collected"
        if moved.counter.kind != "count":
            return f"{value:.0f}%" if moved.counter.kind == "percent" else figure(value)
        return next((f"{value / size:.1f}{name}" for name, size in PREFIXES.items() if value >= size), f"{value:.0f}")

    return f"{moved.counter.title}: {spelled(moved.before)} → {spelled(moved.after)}"


def notes(measured: LadderResult) -> Iterator[Text]:
    if measured.ladder.remark:
        yield Text(measured.ladder.remark, "dim")
    for run in reversed(measured.result.runs):
        if run.reason:
            yield reason_line(run)
        elif run.timing == "stream":
            yield Text(f"{run.name}: no CUDA graph could capture it, so only result.json has its times.", "yellow")


def write_csv(measured: LadderResult, file: Path) -> Path:
    """Unrounded, with a row for each stage and rung."""
    rows = [record(panel, rung) for panel in measured.panels for rung in (*panel.rungs, panel.library)]
    return write_rows(rows, file)


def record(panel: Panel, rung: RungResult) -> dict[str, object]:
    time = rung.time
    moved = rung.moved
    return {
        "stage": panel.title,
        "rung": rung.name,
        "verdict": rung.verdict,
        **time_cells(time),
        "library_share": time and panel.of_library(time),
        "roofline_share": time and panel.of_roofline(time),
        "counter": moved and moved.counter.title,
        "counter_before": moved and moved.before,
        "counter_after": moved and moved.after,
    }
