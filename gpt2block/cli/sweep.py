"""Renders the jobs of a sweep as one table, a row for each subject."""

from collections.abc import Mapping, Sequence

from rich.console import Group
from rich.text import Text

from gpt2block.cli.table import COLOURS, Row, gain_cell, grid_of, legend_of, time_cells
from gpt2block.result import Result

FIGURES = ("µs", "±", "TFLOP/s", "roofline")


def render(jobs: Sequence[tuple[int, Mapping[str, str], Result | None]]) -> Group:
    """Each job comes with its number and its values of the keys that were swept."""
    rows = [
        {"job": Text(str(number)), **{key: Text(value) for key, value in swept.items()}, **cells(result)}
        for number, swept, result in jobs
    ]
    keys = list(jobs[0][1])
    columns = [column for column in ("job", *keys, "verdict", *FIGURES, "speed-up") if any(r.get(column) for r in rows)]
    grid = grid_of(columns, left=(*keys, "verdict", "speed-up"), wrapping=(*keys, "speed-up"))
    for row in rows:
        grid.add_row(*(row.get(column, "") for column in columns))
    legend = {"speed-up": "how many times as fast each job's subject is as its opponents"}
    return Group(grid, *legend_of(legend if "speed-up" in columns else {}))


def cells(result: Result | None) -> Row:
    if result is None:
        return {"verdict": Text("did not run", COLOURS["error"])}
    subject, *others = result.runs
    gains = [Text.assemble(gain, f" vs {run.name}") for run in others if (gain := gain_cell(subject, run))]
    return {
        "verdict": Text(subject.verdict, COLOURS[subject.verdict]),
        **time_cells(subject.time, subject.rates),
        "speed-up": Text("\n").join(gains),
    }
