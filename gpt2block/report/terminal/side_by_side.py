"""Renders why a baseline is faster: where the time goes, and then the counters of those stages side by side."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpt2block.report.differences import Difference, StageComparison, Unit, baselines, by_stage, longest
from gpt2block.report.format import figure
from gpt2block.report.terminal.table import grid_of
from gpt2block.results.result import Result
from gpt2block.results.run import Counters, Run

LONGEST_NAME = 44
MOST_BASELINES = 3
SLOWER = 1.1  # a kernel is measured once, and the same one varies by a few percent
PREFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


def render(result: Result) -> Iterator[RenderableType]:
    compared = baselines(result)
    for baseline in compared[:MOST_BASELINES]:
        stages = by_stage(result.candidate, baseline)
        yield Text.assemble("\n", (f"{result.candidate.name} against {baseline.name}", "bold"), ": µs by stage")
        yield summary(stages, result.candidate, baseline)
        losses = [stage for stage in stages if stage.time.ours > SLOWER * stage.time.theirs]
        for stage in losses or [max(stages, key=lambda stage: abs(stage.lost_us))]:
            yield from details(stage, result.candidate, baseline)
    if rest := compared[MOST_BASELINES:]:
        yield Text(f"\ndifferences.csv also has {', '.join(run.name for run in rest)}.", "dim")


def two_sides(candidate: Run, baseline: Run, last: str) -> Table:
    grid = grid_of(("",), left=("",))
    for title in (candidate.name, baseline.name, last):
        grid.add_column(Text(title), justify="right", overflow="fold")
    return grid


def summary(stages: list[StageComparison], candidate: Run, baseline: Run) -> Table:
    grid = two_sides(candidate, baseline, "lost")
    for stage in stages:
        grid.add_row(stage.title, figure(stage.time.ours), figure(stage.time.theirs), f"{stage.lost_us:+,.1f}")
    return grid


def details(stage: StageComparison, candidate: Run, baseline: Run) -> Iterator[RenderableType]:
    yield Text.assemble((stage.title, "bold"), ": the largest differences first")
    grid = two_sides(candidate, baseline, "ratio")
    for found in stage.differences:
        grid.add_row(Text(found.title), amount(found.ours, found.unit), amount(found.theirs, found.unit), ratio(found))
    yield grid
    for run, kernels in ((candidate, stage.ours), (baseline, stage.theirs)):
        yield from diagnosis(longest(kernels), run.name)
    yield Text()


def diagnosis(kernel: Counters, owner: str) -> Iterator[RenderableType]:
    yield Text.assemble(indented(kernel.name), (f" ({owner})", "dim"), f": {kernel.bound}")
    for line in kernel.lines:
        place = f"    {line.samples_pct:3.0f}% {line.file}:{line.line}"
        text = Text.assemble(place, (f" {line.stall or ''}  ", "dim"), (line.text, "cyan"))
        text.no_wrap, text.overflow = True, "ellipsis"
        yield text


def indented(name: str) -> Text:
    text = Text(f"  {name}")
    text.truncate(LONGEST_NAME, overflow="ellipsis")
    return text


def amount(value: float, unit: Unit) -> str:
    if unit == "us":
        return f"{figure(value)} µs"
    if unit == "percent":
        return f"{value:.0f}%"
    prefix = next((prefix for prefix, size in PREFIXES.items() if value >= size), "")
    number = f"{value / PREFIXES[prefix]:.1f}" if prefix else f"{value:.0f}"
    return f"{number} {prefix}B" if unit == "bytes" else number + prefix


def ratio(found: Difference) -> str:
    """Shares are left to speak for themselves."""
    return f"{figure(found.ours / found.theirs)}×" if found.unit != "percent" and found.ours and found.theirs else ""
