"""Says whether one run is faster than another: a later result of a case than the first, or a swap than its base."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpt2block.report.format import assignments, change, figure
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Run
from gpt2block.results.stats import speed_up


def comparisons(results: Sequence[LabelledResult]) -> list[str]:
    cases: dict[str, list[LabelledResult]] = {}
    for result in results:
        cases.setdefault(assignments(result.settings), []).append(result)
    return [
        sentence(result, ours, first, theirs)
        for first, *later in cases.values()
        for result in later
        for ours, theirs in pairs(result, first, baselines=len(later) == 1)
    ]


def pairs(result: LabelledResult, first: LabelledResult, baselines: bool) -> Iterator[tuple[Run, Run]]:
    """The candidates, whatever their names. Baselines of one name show whether the conditions moved instead."""
    yield result.candidate, first.candidate
    if baselines:
        earlier = {run.name: run for run in first.runs[1:]}
        yield from ((run, earlier[run.name]) for run in result.runs[1:] if run.name in earlier)


def sentence(result: LabelledResult, ours: Run, first: LabelledResult, theirs: Run) -> str:
    opening = f"{ours.name} in {result.label} against {theirs.name} in {first.label}"
    for run, label in ((ours, result.label), (theirs, first.label)):
        if run.verdict != "pass":
            return f"{opening}: not compared, since the verdict in {label} is {run.verdict}."
    if not (gain := speed_up(ours, theirs)):
        return f"{opening}: not compared, since they were not both timed."
    alike = ours.timing == theirs.timing
    times = (ours.time, theirs.time) if alike else (ours.plain_call, theirs.plain_call)
    figures = " against ".join(f"{figure(time.median_us)} µs" for time in times if time)
    line = f"{opening}: {change(gain)} ({figures}{'' if alike else ', as plain calls'})."
    if result.device.name != first.device.name:
        line += f" The cards differ: {result.device.name} against {first.device.name}."
    return line


def mismatch(first: LabelledResult, second: LabelledResult) -> str:
    keys = [key for key, value in first.settings.items() if value != second.settings[key]]
    one, other = (assignments({key: result.settings[key] for key in keys}) for result in (first, second))
    return f"{first.label} and {second.label} are not compared, since their cases differ: {one} against {other}."


@dataclass(frozen=True)
class Swap:
    series: str  # "alone" or "cumulative"
    stage: str
    run: Run
    before: Run  # the same block without this swap
    outcome: str
    saved_us: float | None = None
    interval_us: tuple[float, float] | None = None


def swaps_of(result: LabelledResult) -> list[Swap]:
    if result.ablation is None:
        return []
    runs = {run.name: run for run in result.runs}
    before = runs[result.ablation.base]
    swaps = [swap("alone", stage, runs[name], before) for stage, name in result.ablation.alone.items()]
    for stage, name in result.ablation.cumulative.items():
        swaps.append(swap("cumulative", stage, runs[name], before))
        before = runs[name]
    return swaps


def swap(series: str, stage: str, run: Run, before: Run) -> Swap:
    if not (gain := speed_up(run, before)):
        return Swap(series, stage, run, before, "not compared" if run.verdict == "pass" else run.verdict)
    outcome = change(gain) if run.timing == before.timing else f"{change(gain)}, as plain calls"
    return Swap(series, stage, run, before, outcome, gain.saved_us, gain.saved_interval_us)
