"""Renders the jobs of a sweep as one table, a row for each candidate."""

from collections.abc import Mapping, Sequence

from rich.console import Group
from rich.text import Text

from gpt2block.report.terminal.table import COLOURS, Row, gain_cell, legend_of, table_of, time_cells
from gpt2block.results.result import Result

FIGURES = ("µs", "±", "TFLOP/s", "roofline")


def render(jobs: Sequence[tuple[int, Mapping[str, str], Result | None]]) -> Group:
    """Each job comes with its number and its values of the keys that were swept."""
    rows = [
        {"job": Text(str(number)), **{key: Text(value) for key, value in swept.items()}, **cells(result)}
        for number, swept, result in jobs
    ]
    keys = list(jobs[0][1])
    columns = ("job", *keys, "verdict", *FIGURES, "speed-up")
    table = table_of(rows, columns, left=(*keys, "verdict", "speed-up"), wrapping=(*keys, "speed-up"))
    legend = {"speed-up": "how many times as fast each job's candidate is as its baselines"}
    return Group(table, *legend_of(legend if any(row.get("speed-up") for row in rows) else {}))


def cells(result: Result | None) -> Row:
    if result is None:
        return {"verdict": Text("did not run", COLOURS["error"])}
    candidate, *others = result.runs
    gains = [Text.assemble(gain, f" vs {run.name}") for run in others if (gain := gain_cell(candidate, run))]
    return {
        "verdict": Text(candidate.verdict, COLOURS[candidate.verdict]),
        **time_cells(candidate.time, candidate.rates),
        "speed-up": Text("\n").join(gains),
    }
