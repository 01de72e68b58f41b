"""Tables of many candidates: the jobs of a sweep, and the swaps of an ablation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rich.console import Group
from rich.text import Text

from gpt2block.report.compare import Swap, swaps_of
from gpt2block.report.format import figure
from gpt2block.report.terminal.table import COLOURS, Row, gain_cell, grid_of, legend_of, render, table_of, time_cells
from gpt2block.results.job import Ablation
from gpt2block.results.result import Result
from gpt2block.results.run import Run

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
    candidate, *baselines = result.runs
    gains = [Text.assemble(gain, f" vs {run.name}") for run in baselines if (gain := gain_cell(candidate, run))]
    return {
        "verdict": Text(candidate.verdict, COLOURS[candidate.verdict]),
        **time_cells(candidate.time, candidate.rates),
        "speed-up": Text("\n").join(gains),
    }


def ablation_table(result: Result, ablation: Ablation, width: int) -> Group:
    """The usual table without the steps in between, unless they went wrong, and then those steps."""
    base = next(run for run in result.runs if run.name == ablation.base)
    swaps = {(swap.series, swap.stage): swap for swap in swaps_of(result)}
    grid = grid_of(ABLATION_COLUMNS, left=("", "ran by"), wrapping=("saves", "saves more"))
    grid.add_row(Text(base.name, "bold"), "", time_cell(base), "", time_cell(base))
    for stage in ablation.alone:
        alone, cumulative = swaps["alone", stage], swaps["cumulative", stage]
        cells = time_cell(alone.run), saving(alone), time_cell(cumulative.run), saving(cumulative)
        grid.add_row(f"  {stage}", Text(alone.run.stages.get(stage, "")), *cells)
    legend = {
        "alone": f"the block with only this stage swapped into {base.name}. Cumulative also swaps those above",
        "saves": f"µs less than {base.name}, or for cumulative than the row above, with its interval",
    }
    return Group(render(replace(result, runs=result.main_runs), width), grid, *legend_of(legend))


def time_cell(run: Run) -> Text:
    return Text(figure(run.time.median_us)) if run.time else Text(run.verdict, COLOURS[run.verdict])


def saving(swap: Swap) -> Text:
    if swap.run is swap.before or not (gain := swap.gain):
        return Text()
    saved, least, most = map(figure, (gain.saved_us, *gain.saved_interval_us))
    verdict = (saved, "green" if gain.saved_us > 0 else "red") if gain.significant else "no change"
    return Text.assemble(verdict, (f" ({least} to {most})", "dim"))
