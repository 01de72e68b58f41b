"""task=report: a page, charts and CSV files for stored results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.report import compare, series
from gpt2block.report.load import LabelledResult, load
from gpt2block.report.terminal.console import Terminal
from gpt2block.results import folders
from gpt2block.results.result import CORRECT
from gpt2block.tasks.common.task import Config, Outcome, Task, key


@dataclass
class ReportConfig(Config):
    runs: list[str] = key([], "runs or sweeps, separated by commas", "paths")


def run(config: ReportConfig, folder: Path, terminal: Terminal) -> Outcome:
    if not config.runs:
        raise UsageError("task=report needs runs=, as in runs=profiles/runs or runs=old,new.")
    results = load([Path(run).expanduser() for run in config.runs])
    lines = compare.comparisons(series.to_compare(results))
    if not lines and len(config.runs) == len(results) == 2:
        lines = [compare.mismatch(*results)]
    for line in (*(one.summary for one in series.series_in(results)), *lines):
        terminal.line(line)
    return Outcome(CORRECT, written=(write(results, folder),))


def write(results: Sequence[LabelledResult], folder: Path) -> Path:
    try:
        from gpt2block.report import page  # matplotlib is slow to import
    except OSError as error:  # neither its cache nor a temporary one can be written
        raise UsageError(f"No report can be drawn: {error}") from error
    try:
        return page.write(results, folder)
    except OSError as error:
        raise folders.unwritable(folder, error) from error


TASK = Task(
    summary="write report.html for stored runs; needs no GPU",
    config=ReportConfig,
    run=run,
    folder=folders.reusable,
    examples={"task=report runs=old,new": "faster, slower or no change"},
)
