"""Works out which key a set of results varies, and arranges their times as curves over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2block.contract import STAGES
from gpt2block.report.record import Record
from gpt2block.report.words import assignments, spelled
from gpt2block.result import Run

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scaling:
    key: str
    values: tuple[Any, ...]  # ascending if they are numbers
    conditions: str  # what all its points share
    curves: Mapping[str, Mapping[str, Run]]  # by contender, then by the value as it is spelled; timed runs only


def varying(records: Sequence[Record]) -> list[dict[str, Any]]:
    """For each result, its values of the keys that are not the same in all."""
    everything = [{**record.settings, **record.request.settings} for record in records]
    keys = dict.fromkeys(key for settings in everything for key in settings)
    keys = dict.fromkeys(key for key in keys if len({spelled(settings.get(key)) for settings in everything}) > 1)
    return [
        {key: settings.get(key, settings["impl"] if key in STAGES else None) for key in keys} for settings in everything
    ]


def numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def scalings(records: Sequence[Record]) -> list[Scaling]:
    """Numbers make the best axis, and then the key with the most values. Each card and other case gets a chart."""
    varied = varying(records)
    columns = {key: [settings[key] for settings in varied] for key in varied[0]}
    if not columns:
        return []
    key = max(columns, key=lambda key: (numeric(columns[key]), len(set(map(spelled, columns[key])))))
    groups: dict[str, list[tuple[Record, Settings]]] = {}
    for record, settings in zip(records, varied, strict=True):
        fixed = {name: value for name, value in record.settings.items() if name != key and value is not None}
        groups.setdefault(f"{assignments(fixed)}, on {record.device.name}", []).append((record, settings))
    found = (scaling(key, conditions, members) for conditions, members in groups.items())
    return [one for one in found if any(len(curve) > 1 for curve in one.curves.values())]


def scaling(key: str, conditions: str, members: Sequence[tuple[Record, Settings]]) -> Scaling:
    values = list({spelled(settings[key]): settings[key] for _, settings in members}.values())
    curves: dict[str, dict[str, Run]] = {}
    for record, settings in members:
        for run in record.runs:
            if run.time:
                name = subject_name(record, key) if run is record.subject else run.name
                name += " (no graph)" if run.timing == "stream" else ""
                curves.setdefault(name, {}).setdefault(spelled(settings[key]), run)
    return Scaling(key, tuple(sorted(values) if numeric(values) else values), conditions, curves)


def subject_name(record: Record, key: str) -> str:
    """One name for the whole curve, though the swept key may be part of each subject's own."""
    if key in record.settings:
        return record.subject.name
    settings = {**record.request.settings, key: "…"}
    settings = {name: value for name, value in settings.items() if (name, value) != ("launch", "auto")}
    return assignments(settings) if key == "impl" else f"{settings.pop('impl')} {assignments(settings)}"
