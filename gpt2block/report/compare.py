"""Says whether one run is faster than another: a later result of a case than the first, or a swap than its base."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block.report.format import assignments, change, figure
from gpt2block.report.load import LabelledResult
from gpt2block.results.result import Result
from gpt2block.results.run import Run
from gpt2block.results.stats import SpeedUp, speed_up


def comparisons(results: Sequence[LabelledResult]) -> list[str]:
    cases: dict[str, list[LabelledResult]] = {}
    for result in results:
        cases.setdefault(assignments(result.settings), []).append(result)
    lines = []
    for first, *later in cases.values():
        # The candidates, whatever their names. Between two results, a shared baseline shows whether conditions moved.
        shared = {run.name: run for run in first.runs[1:]} if len(later) == 1 else {}
        for result in later:
            lines.append(sentence(result, result.candidate, first, first.candidate))
            lines += [sentence(result, run, first, shared[run.name]) for run in result.runs[1:] if run.name in shared]
    return lines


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

    @property
    def gain(self) -> SpeedUp | None:
        return speed_up(self.run, self.before)

    @property
    def outcome(self) -> str:
        if not self.gain:
            return "not compared" if self.run.verdict == "pass" else self.run.verdict
        return change(self.gain) if self.run.timing == self.before.timing else f"{change(self.gain)}, as plain calls"


def swaps_of(result: Result) -> list[Swap]:
    if result.ablation is None:
        return []
    runs = {run.name: run for run in result.runs}
    before = runs[result.ablation.base]
    swaps = [Swap("alone", stage, runs[name], before) for stage, name in result.ablation.alone.items()]
    for stage, name in result.ablation.cumulative.items():
        swaps.append(Swap("cumulative", stage, runs[name], before))
        before = runs[name]
    return swaps
