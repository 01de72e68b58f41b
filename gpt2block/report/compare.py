"""Says whether a later result of a case is faster than the first, by the rule of a speed-up within a run."""

from collections.abc import Iterator, Sequence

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
