"""The report's numbers as rows. The CSV files hold them in full, and the page shows them rounded."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpt2block.core.family import stages_of
from gpt2block.report.compare import swaps_of
from gpt2block.report.differences import baselines, by_stage
from gpt2block.report.format import assignments, stage_name
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Check, Counters, Kernel, Rates, Time
from gpt2block.results.stats import speed_up

FORMULA_SIGNS = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts with one of these

Row = dict[str, Any]


def times(result: LabelledResult) -> Iterator[Row]:
    for run in result.runs:
        gain = None if run is result.candidate else speed_up(result.candidate, run)
        yield {
            "name": run.name,
            "verdict": run.verdict,
            "timing": run.timing,
            **time_cells(run.time),
            "speed_up": gain and gain.ratio,
            "significant": gain and gain.significant,
            "plain_us": run.plain_call.median_us if run.plain_call and run.timing != "cpu" else None,
            "no_graph_us": no_graph.median_us if (no_graph := run.device_time_without_graph) else None,
            **rate_cells(run.rates),
            "sm_clock_mhz": run.sm_clock_mhz,
            **check_cells(run.check),
            "failed_stage": run.failed_stage,
            "reason": run.reason,
        }


def stages(result: LabelledResult) -> Iterator[Row]:
    for run in result.runs:
        for span in run.spans:
            cells = {**time_cells(span.time), **rate_cells(span.rates), **check_cells(span.check)}
            yield {"name": run.name, "stages": stage_name(stages_of(span.steps)), "ran_by": span.ran_by, **cells}


def kernels(result: LabelledResult) -> Iterator[Row]:
    for name, timeline in result.timelines.items():
        for kernel in timeline.kernels:
            yield {**kernel_cells(name, kernel), "source": timeline.source, "mode": timeline.mode}


def counters(result: LabelledResult) -> Iterator[Row]:
    for run in result.runs:
        for kernel in run.counters or ():
            cells = kernel_cells(run.name, kernel)
            del cells["lines"]
            yield cells | {"stalls": assignments(kernel.stalls)}


def source_lines(result: LabelledResult) -> Iterator[Row]:
    for run in result.runs:
        for kernel in run.counters or ():
            owner = {"name": run.name, "kernel": kernel.name, "stages": stage_name(kernel.stages)}
            yield from (owner | asdict(line) for line in kernel.lines)


def differences(result: LabelledResult) -> Iterator[Row]:
    for baseline in baselines(result):
        for stage in by_stage(result.candidate, baseline):
            for found in stage.differences:
                yield {
                    "name": result.candidate.name,
                    "against": baseline.name,
                    "stages": stage.title,
                    "measure": found.title,
                    "unit": found.unit,
                    "candidate": found.ours,
                    "baseline": found.theirs,
                }


def tiles(result: LabelledResult) -> Iterator[Row]:
    for run in result.runs:
        yield from ({"name": run.name, **asdict(tile), "stages": stage_name(tile.stages)} for tile in run.tiles or ())


def ablation(result: LabelledResult) -> Iterator[Row]:
    for swap in swaps_of(result):
        low, high = swap.gain.saved_interval_us if swap.gain else (None, None)
        yield {
            "series": swap.series,
            "stage": swap.stage,
            "name": swap.run.name,
            "against": swap.before.name,
            **time_cells(swap.run.time),
            "saved_us": swap.gain and swap.gain.saved_us,
            "saved_low_us": low,
            "saved_high_us": high,
            "outcome": swap.outcome,
        }


TABLES = {
    table.__name__: table for table in (times, stages, kernels, counters, source_lines, differences, tiles, ablation)
}


def time_cells(time: Time | None) -> Row:
    values = (time.median_us, *time.interval_us) if time else (None, None, None)
    return dict(zip(("median_us", "low_us", "high_us"), values, strict=True))


def rate_cells(rates: Rates | None) -> Row:
    return {key: rates and getattr(rates, key) for key in ("tflops", "gb_per_s", "roofline_share")}


def check_cells(check: Check | None) -> Row:
    return {"error": check and check.error, "allowance": check and check.allowance}


def kernel_cells(run: str, kernel: Kernel | Counters) -> Row:
    cells = asdict(kernel)
    return {"name": run, "kernel": cells.pop("name"), **cells, "stages": stage_name(kernel.stages)}


def write_csv(results: Sequence[LabelledResult], out: Path) -> None:
    """One file for each table that has rows. Every row ends with its case, so that a sweep can be pivoted."""
    for name, table in TABLES.items():
        rows = [
            {"run": result.label, **row, **result.settings, "device": result.device.name}
            for result in results
            for row in table(result)
        ]
        if rows:
            write_rows(rows, out / f"{name}.csv")


def write_rows(rows: Sequence[Row], file: Path) -> Path:
    with file.open("w", encoding="utf-8", errors="replace", newline="") as stream:
        csv.writer(stream).writerows([list(rows[0]), *(map(inert, row.values()) for row in rows)])
    return file


def inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_SIGNS) else cell
