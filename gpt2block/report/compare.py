"""Says whether a later result of a case is faster than the first, by the rule of a race's speed-up."""

from collections.abc import Iterator, Sequence

from gpt2block.figures import figure
from gpt2block.report.record import Record
from gpt2block.report.words import assignments, change
from gpt2block.result import Run
from gpt2block.timing.estimate import speed_up


def comparisons(records: Sequence[Record]) -> list[str]:
    cases: dict[str, list[Record]] = {}
    for record in records:
        cases.setdefault(assignments(record.settings), []).append(record)
    return [
        sentence(record, ours, first, theirs)
        for first, *later in cases.values()
        for record in later
        for ours, theirs in pairs(record, first, opponents=len(later) == 1)
    ]


def pairs(record: Record, first: Record, opponents: bool) -> Iterator[tuple[Run, Run]]:
    """The subjects, whatever their names. Opponents of one name show whether the conditions moved instead."""
    yield record.subject, first.subject
    if opponents:
        earlier = {run.name: run for run in first.runs[1:]}
        yield from ((run, earlier[run.name]) for run in record.runs[1:] if run.name in earlier)


def sentence(record: Record, ours: Run, first: Record, theirs: Run) -> str:
    opening = f"{ours.name} in {record.label} against {theirs.name} in {first.label}"
    for run, label in ((ours, record.label), (theirs, first.label)):
        if run.verdict != "pass":
            return f"{opening}: not compared, since the verdict in {label} is {run.verdict}."
    if not (gain := speed_up(ours, theirs)):
        return f"{opening}: not compared, since they were not both timed."
    alike = ours.timing == theirs.timing
    times = (ours.time, theirs.time) if alike else (ours.plain_call, theirs.plain_call)
    figures = " against ".join(f"{figure(time.median_us)} µs" for time in times if time)
    line = f"{opening}: {change(gain)} ({figures}{'' if alike else ', as plain calls'})."
    if record.device.name != first.device.name:
        line += f" The cards differ: {record.device.name} against {first.device.name}."
    return line


def mismatch(first: Record, second: Record) -> str:
    keys = [key for key, value in first.settings.items() if value != second.settings[key]]
    one, other = (assignments({key: record.settings[key] for key in keys}) for record in (first, second))
    return f"{first.label} and {second.label} are not compared, since their cases differ: {one} against {other}."
