"""A measured ladder as a table for the terminal, and as CSV."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Group
from rich.text import Text

from gpt2block.report.format import change, figure
from gpt2block.report.tables import time_cells, write_rows
from gpt2block.report.terminal.table import COLOURS, heading, legend_of, reason_line, roofline_meaning, spread, table_of
from gpt2block.tasks.ladder.panels import CounterChange, LadderResult, Panel, RungResult

PREFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


def render(measured: LadderResult, width: int) -> Group:
    first = measured.panels[0]
    peak = measured.result.device.peak
    rows = []
    for panel in measured.panels:
        rows.append({"": Text(panel.title, "bold")})
        rows += [cells(panel, rung) for rung in (*panel.rungs, panel.library)]
    wanted = ("", "adds", "verdict", "µs", "±", "step", first.unit, "library", "roofline", "counter")
    left = ("", "adds", "verdict", "counter")
    dispensable = ("adds", "±", first.unit, "roofline")
    table = table_of(rows, wanted, left, wrapping=("counter",), dispensable=dispensable, width=width)

    legend = {
        "µs ±": "device time in a CUDA graph: median, 95% interval",
        "step": "against the rung before",
        "library": f"share of the speed of {first.library.name}",
        "roofline": roofline_meaning(peak) if peak else "",
        "counter": "on the rung before → on this one, over the kernels of one block",
    }
    shown = {term: meaning for term, meaning in legend.items() if any(row.get(term.split()[0]) for row in rows)}
    title = Text(f"\n{measured.ladder.title}, rung by rung", "bold")
    return Group(title, heading(measured.result), table, *legend_of(shown), *notes(measured))


def cells(panel: Panel, rung: RungResult) -> dict[str, Text]:
    texts = {"adds": rung.idea, "step": change(rung.gain) if rung.gain else ""}
    if time := rung.time:
        texts |= {
            "µs": figure(time.median_us),
            "±": spread(time),
            panel.unit: figure(panel.rate(time.median_us)),
            "library": percent(panel.of_library(time)),
            "roofline": percent(panel.of_roofline(time)),
        }
    if rung.moved:
        texts["counter"] = movement(rung.moved)
    row = {column: Text(text) for column, text in texts.items()}
    return {"": Text(f"  {rung.name}"), "verdict": Text(rung.verdict, COLOURS[rung.verdict]), **row}


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def movement(moved: CounterChange) -> str:
    def spelled(value: float | None) -> str:
        if value is None:
            return "not collected"
        if moved.counter.kind != "count":
            return f"{value:.0f}%" if moved.counter.kind == "percent" else figure(value)
        return next((f"{value / size:.1f}{name}" for name, size in PREFIXES.items() if value >= size), f"{value:.0f}")

    return f"{moved.counter.title}: {spelled(moved.before)} → {spelled(moved.after)}"


def notes(measured: LadderResult) -> Iterator[Text]:
    if measured.ladder.remark:
        yield Text(measured.ladder.remark, "dim")
    for run in reversed(measured.result.runs):
        if run.reason:
            yield reason_line(run)
        elif run.timing == "stream":
            yield Text(f"{run.name}: no CUDA graph could capture it, so only result.json has its times.", "yellow")


def write_csv(measured: LadderResult, file: Path) -> Path:
    """Unrounded, with a row for each stage and rung."""
    rows = [record(panel, rung) for panel in measured.panels for rung in (*panel.rungs, panel.library)]
    return write_rows(rows, file)


def record(panel: Panel, rung: RungResult) -> dict[str, object]:
    time = rung.time
    moved = rung.moved
    return {
        "stage": panel.title,
        "rung": rung.name,
        "verdict": rung.verdict,
        **time_cells(time),
        "library_share": time and panel.of_library(time),
        "roofline_share": time and panel.of_roofline(time),
        "counter": moved and moved.counter.title,
        "counter_before": moved and moved.before,
        "counter_after": moved and moved.after,
    }
