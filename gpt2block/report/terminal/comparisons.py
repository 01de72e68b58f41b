"""Tables of many candidates: the jobs of a sweep, and the swaps of an ablation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rich.console import Group
from rich.text import Text

from gpt2block.report.format import figure
from gpt2block.report.terminal import table
from gpt2block.report.terminal.table import COLOURS, Row, gain_cell, legend_of, table_of, time_cells
from gpt2block.results.job import Ablation
from gpt2block.results.result import Result
from gpt2block.results.run import Run
from gpt2block.results.stats import speed_up

FIGURES = ("µs", "±", "TFLOP/s", "roofline")
ABLATION_COLUMNS = ("", "ran by", "alone µs", "saves", "cumulative µs", "saves more")


def sweep_table(jobs: Sequence[tuple[int, Mapping[str, str], Result | None]]) -> Group:
    """Each job comes with its number and its values of the keys that were swept."""
    rows = [
        {"job": Text(str(number)), **{key: Text(value) for key, value in swept.items()}, **job_cells(result)}
        for number, swept, result in jobs
    ]
    keys = list(jobs[0][1])
    columns = ("job", *keys, "verdict", *FIGURES, "speed-up")
    table = table_of(rows, columns, left=(*keys, "verdict", "speed-up"), wrapping=(*keys, "speed-up"))
    legend = {"speed-up": "how many times as fast each job's candidate is as its baselines"}
    return Group(table, *legend_of(legend if any(row.get("speed-up") for row in rows) else {}))


def job_cells(result: Result | None) -> Row:
    if result is None:
        return {"verdict": Text("did not run", COLOURS["error"])}
    candidate, *others = result.runs
    gains = [Text.assemble(gain, f" vs {run.name}") for run in others if (gain := gain_cell(candidate, run))]
    return {
        "verdict": Text(candidate.verdict, COLOURS[candidate.verdict]),
        **time_cells(candidate.time, candidate.rates),
        "speed-up": Text("\n").join(gains),
    }


def ablation_table(result: Result, ablation: Ablation, width: int) -> Group:
    """The usual table without the steps in between, unless they went wrong, and then those steps."""
    runs = {run.name: run for run in result.runs}
    base = before = runs[ablation.base]
    grid = table.grid_of(ABLATION_COLUMNS, left=("", "ran by"), wrapping=("saves", "saves more"))
    grid.add_row(Text(base.name, "bold"), "", time_cell(base), "", time_cell(base))
    for stage, name in ablation.alone.items():
        alone, so_far = runs[name], runs[ablation.cumulative[stage]]
        cells = time_cell(alone), saving(alone, base), time_cell(so_far), saving(so_far, before)
        grid.add_row(f"  {stage}", Text(alone.stages.get(stage, "")), *cells)
        before = so_far
    legend = {
        "alone": f"the block with only this stage swapped into {base.name}. Cumulative also swaps those above",
        "saves": f"µs less than {base.name}, or for cumulative than the row above, with its interval",
    }
    return Group(table.render(replace(result, runs=result.main_runs), width), grid, *table.legend_of(legend))


def time_cell(run: Run) -> Text:
    return Text(figure(run.time.median_us)) if run.time else Text(run.verdict, table.COLOURS[run.verdict])


def saving(run: Run, before: Run) -> Text:
    if run is before or not (gain := speed_up(run, before)):
        return Text()
    saved, least, most = map(figure, (gain.saved_us, *gain.saved_interval_us))
    verdict = (saved, "green" if gain.saved_us > 0 else "red") if gain.significant else "no change"
    return Text.assemble(verdict, (f" ({least} to {most})", "dim"))
