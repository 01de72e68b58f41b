"""Sets runs against each other: two results of one case, a swap and its base, or the points of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2block.core.family import STAGES
from gpt2block.report.format import assignments, change, figure, spelled
from gpt2block.report.load import LabelledResult
from gpt2block.results.result import Result
from gpt2block.results.run import Run
from gpt2block.results.stats import SpeedUp, speed_up, timed_alike

Settings = Mapping[str, Any]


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
    compared = timed_alike(ours, theirs)
    figures = " against ".join(f"{figure(time.median_us)} µs" for time in (compared.ours, compared.theirs) if time)
    line = f"{opening}: {change(gain)} ({figures}{compared.how})."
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
        return change(self.gain) + timed_alike(self.run, self.before).how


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


@dataclass(frozen=True)
class Scaling:
    key: str
    values: tuple[Any, ...]  # ascending if they are numbers
    conditions: str  # what all its points share
    curves: Mapping[str, Mapping[str, Run]]  # by variant, then by the value as it is spelled; timed runs only
    gb_per_s: float | None  # the card's peak, if every point is one token a row, and so bound by memory


def varying(results: Sequence[LabelledResult]) -> list[dict[str, Any]]:
    """For each result, its values of the keys that are not the same in all."""
    everything = [{**result.settings, **result.choices} for result in results]
    keys = dict.fromkeys(key for settings in everything for key in settings)
    keys = dict.fromkeys(key for key in keys if len({spelled(settings.get(key)) for settings in everything}) > 1)
    filled = [{**settings, **result.sizes} for settings, result in zip(everything, results, strict=True)]
    return [
        {key: settings.get(key, settings["impl"] if key in STAGES else None) for key in keys} for settings in filled
    ]


def numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def scalings(results: Sequence[LabelledResult]) -> list[Scaling]:
    """Numbers make the best axis, and then the key with the most values. Each card and other case gets a chart."""
    varied = varying(results)
    columns = {key: [settings[key] for settings in varied] for key in varied[0]}
    if not columns:
        return []
    key = max(columns, key=lambda key: (numeric(columns[key]), len(set(map(spelled, columns[key])))))
    groups: dict[str, list[tuple[LabelledResult, Settings]]] = {}
    for result, settings in zip(results, varied, strict=True):
        fixed = {name: value for name, value in result.settings.items() if name != key and value is not None}
        if fixed.get("padding") == 0:  # goes without saying
            del fixed["padding"]
        groups.setdefault(f"{assignments(fixed)}, on {result.device.name}", []).append((result, settings))
    found = (scaling(key, conditions, members) for conditions, members in groups.items())
    return [one for one in found if any(len(curve) > 1 for curve in one.curves.values())]


def scaling(key: str, conditions: str, members: Sequence[tuple[LabelledResult, Settings]]) -> Scaling:
    values = list({spelled(settings[key]): settings[key] for _, settings in members}.values())
    curves: dict[str, dict[str, Run]] = {}
    for result, settings in members:
        for run in result.runs:
            if run.time:
                name = candidate_name(result, key) if run is result.candidate else run.name
                if run.timing == "stream":  # a curve has one kind of time
                    name += " (no graph)" if run.has_only_wall_time else " (no graph, device time)"
                curves.setdefault(name, {}).setdefault(spelled(settings[key]), run)
    peak = members[0][0].device.peak
    bandwidth = peak.gb_per_s if peak and all(result.case.seq == 1 for result, _ in members) else None
    return Scaling(key, tuple(sorted(values) if numeric(values) else values), conditions, curves, bandwidth)


def candidate_name(result: LabelledResult, key: str) -> str:
    """One name for the whole curve, though the swept key may be part of each candidate's own."""
    if key in result.settings:
        return result.candidate.name
    settings = {**result.choices, key: "…"}
    settings = {name: value for name, value in settings.items() if (name, value) != ("launch", "auto")}
    return assignments(settings) if key == "impl" else f"{settings.pop('impl')} {assignments(settings)}"
