"""A climb as a table for the terminal, and as CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path

from rich.console import Group
from rich.text import Text

from gpt2block.cli.table import COLOURS, fitting, grid_of, heading, legend_of, reason_line, roofline_meaning, spread
from gpt2block.ladder.climb import Climb, Mark, Moved, Panel
from gpt2block.report.words import change, figure

PREFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


def render(climb: Climb, width: int) -> Group:
    first, peak = climb.panels[0], climb.result.job.peak
    rows = []
    for panel in climb.panels:
        rows.append({"": Text(panel.title, "bold")})
        rows += [cells(panel, mark) for mark in (*panel.rungs, panel.library)]
    wanted = ("", "adds", "verdict", "µs", "±", "step", first.unit, "library", "roofline", "counter")
    columns, hint = fitting(rows, wanted, ("adds", "±", first.unit, "roofline"), width)
    grid = grid_of(columns, left=("", "adds", "verdict", "counter"), wrapping=("counter",))
    for row in rows:
        grid.add_row(*(row.get(column, "") for column in columns))

    legend = {
        "µs ±": "device time in a CUDA graph: median, 95% interval",
        "step": "against the rung before",
        "library": f"share of the speed of {first.library.name}",
        "roofline": roofline_meaning(peak) if peak else "",
        "counter": "on the rung before → on this one, over the kernels of one block",
    }
    shown = {term: meaning for term, meaning in legend.items() if term.split()[0] in columns}
    title = Text(f"\n{climb.ladder.title}, rung by rung", "bold")
    return Group(title, heading(climb.result), grid, *hint, *legend_of(shown), *notes(climb))


def cells(panel: Panel, mark: Mark) -> dict[str, Text]:
    texts = {"adds": mark.idea, "step": change(mark.gain) if mark.gain else ""}
    if time := mark.time:
        texts |= {
            "µs": figure(time.median_us),
            "±": spread(time),
            panel.unit: figure(panel.rate(time.median_us)),
            "library": percent(panel.of_library(time)),
            "roofline": percent(panel.of_roofline(time)),
        }
    if mark.moved:
        texts["counter"] = movement(mark.moved)
    row = {column: Text(text) for column, text in texts.items()}
    return {"": Text(f"  {mark.name}"), "verdict": Text(mark.verdict, COLOURS[mark.verdict]), **row}


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def movement(moved: Moved) -> str:
    def spelled(value: float | None) -> str:
        if value is None:
            return "not collected"
        if moved.counter.kind != "count":
            return f"{value:.0f}%" if moved.counter.kind == "percent" else figure(value)
        return next((f"{value / size:.1f}{name}" for name, size in PREFIXES.items() if value >= size), f"{value:.0f}")

    return f"{moved.counter.title}: {spelled(moved.before)} → {spelled(moved.after)}"


def notes(climb: Climb) -> Iterator[Text]:
    if climb.ladder.remark:
        yield Text(climb.ladder.remark, "dim")
    for run in reversed(climb.result.runs):
        if run.reason:
            yield reason_line(run)
        elif run.timing == "stream":
            yield Text(f"{run.name}: no CUDA graph could capture it, so only result.json has its times.", "yellow")


def write_csv(climb: Climb, file: Path) -> Path:
    """Unrounded, with a row for each stage and rung."""
    rows = [record(panel, mark) for panel in climb.panels for mark in (*panel.rungs, panel.library)]
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def record(panel: Panel, mark: Mark) -> dict[str, object]:
    time, moved = mark.time, mark.moved
    return {
        "stage": panel.title,
        "rung": mark.name,
        "verdict": mark.verdict,
        "median_us": time and time.median_us,
        "low_us": time and time.interval_us[0],
        "high_us": time and time.interval_us[1],
        "library_share": time and panel.of_library(time),
        "roofline_share": time and panel.of_roofline(time),
        "counter": moved and moved.counter.title,
        "counter_before": moved and moved.before,
        "counter_after": moved and moved.after,
    }
