"""Renders `task=verify layer=all`: a row for each check, and a column for each variant."""

from rich.console import Group
from rich.text import Text

from gpt2block.report.terminal.table import COLOURS, error_cell, grid_of, legend_of, reason_line, weights_and_device
from gpt2block.results.result import Result
from gpt2block.results.run import Closeness, ModelCheck

LEGEND = {
    "error": "rounding units from Hugging Face in float64 / allowed",
    "block N": "alone, on the float64 model's hidden state. The logits and the perplexity are the whole model's",
}


def render(result: Result) -> Group:
    runs, precision = result.runs, result.case.precision
    checked = {run.name: run.all_layers for run in runs if run.all_layers}
    first = next(iter(checked.values()), None)
    text = f"{first.tokens} tokens of the bundled text, " if first else ""
    heading = Text.assemble((f"every block, {text}{precision}\n", "bold"), weights_and_device(result))
    errors = grid_of(("",), left=("",))
    for run in runs:
        errors.add_column(Text(run.name), justify="right")
    columns = [check_cells(run.all_layers) if run.all_layers else {} for run in runs]
    for label in check_cells(first) if first else ():
        errors.add_row(label, *(column.get(label, "") for column in columns))
    errors.add_row(Text("verdict", "bold"), *(Text(run.verdict, COLOURS[run.verdict]) for run in runs))
    reasons = [reason_line(run) for run in runs if run.reason]
    if not first:
        return Group(heading, errors, *reasons)

    figures = grid_of(("", "perplexity", "rms error of the logits"), left=("",))
    versions = {name: found.ours for name, found in checked.items()}
    emulating = f", emulating {precision.operand.name}" if precision.is_quantised else ""
    versions[f"stock, in {precision.stock.name}{emulating}"] = first.stock
    for name, closeness in versions.items():
        figures.add_row(Text(name), *figure_cells(closeness))
    perplexities = {"stock, in float64": first.exact_perplexity}
    if precision.is_quantised:
        perplexities = {
            "stock, in float64, on the dequantised weights": first.exact_perplexity,
            f"stock, in {precision.stock.name}, unquantised": first.unquantised_perplexity,
        }
    for name, perplexity in perplexities.items():
        figures.add_row(name, figure_cells(Closeness(None, perplexity))[0])
    stages = [f"{run.name} ran as " + ", ".join(map("=".join, run.stages.items())) for run in runs if run.stages]
    return Group(heading, errors, figures, *legend_of(LEGEND), *(Text(line, "dim") for line in stages), *reasons)


def check_cells(found: ModelCheck) -> dict[str, Text]:
    checks = {f"block {layer}": check for layer, check in enumerate(found.blocks)}
    checks |= {"logits": found.logits, "perplexity": found.perplexity}
    return {label: error_cell(check) for label, check in checks.items()}


def figure_cells(closeness: Closeness) -> list[str]:
    figures = (closeness.perplexity, ",.4f"), (closeness.logits_error, ".2e")
    return ["not finite" if value is None else format(value, style) for value, style in figures]
