"""Works out which key a set of results varies, and arranges their times as curves over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2block.core.family import STAGES
from gpt2block.report.format import assignments, spelled
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Run

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scaling:
    key: str
    values: tuple[Any, ...]  # ascending if they are numbers
    conditions: str  # what all its points share
    curves: Mapping[str, Mapping[str, Run]]  # by variant, then by the value as it is spelled; timed runs only


def varying(results: Sequence[LabelledResult]) -> list[dict[str, Any]]:
    """For each result, its values of the keys that are not the same in all."""
    everything = [{**result.settings, **result.choices} for result in results]
    keys = dict.fromkeys(key for settings in everything for key in settings)
    keys = dict.fromkeys(key for key in keys if len({spelled(settings.get(key)) for settings in everything}) > 1)
    return [
        {key: settings.get(key, settings["impl"] if key in STAGES else None) for key in keys} for settings in everything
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
                name += " (no graph)" if run.timing == "stream" else ""
                curves.setdefault(name, {}).setdefault(spelled(settings[key]), run)
    return Scaling(key, tuple(sorted(values) if numeric(values) else values), conditions, curves)


def candidate_name(result: LabelledResult, key: str) -> str:
    """One name for the whole curve, though the swept key may be part of each candidate's own."""
    if key in result.settings:
        return result.candidate.name
    settings = {**result.choices, key: "…"}
    settings = {name: value for name, value in settings.items() if (name, value) != ("launch", "auto")}
    return assignments(settings) if key == "impl" else f"{settings.pop('impl')} {assignments(settings)}"
