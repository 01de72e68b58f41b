"""Renders what each swap of an ablation buys the whole block."""

from dataclasses import replace

from rich.console import Group
from rich.text import Text

from gpt2block.report.format import figure
from gpt2block.report.terminal import table
from gpt2block.results.job import Ablation
from gpt2block.results.result import Result
from gpt2block.results.run import Run
from gpt2block.results.stats import speed_up

COLUMNS = ("", "ran by", "alone µs", "saves", "cumulative µs", "saves more")


def render(result: Result, ablation: Ablation, width: int) -> Group:
    """The usual table without the steps in between, unless they went wrong, and then those steps."""
    runs = {run.name: run for run in result.runs}
    base = before = runs[ablation.base]
    grid = table.grid_of(COLUMNS, left=("", "ran by"), wrapping=("saves", "saves more"))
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
