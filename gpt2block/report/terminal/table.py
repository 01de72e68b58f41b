"""The main table of a result, and the pieces that the other tables share."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpt2block.core.family import stages_of
from gpt2block.report.format import diagnosis_lines, figure, stage_name
from gpt2block.results.job import Peak
from gpt2block.results.result import Result
from gpt2block.results.run import Check, Rates, Run, Time
from gpt2block.results.stats import speed_up

COLOURS = {"pass": "green", "fail": "bold red", "error": "red", "unsupported": "yellow"}
METHODS = {
    "graph": "device time per block in a CUDA graph",
    "stream": "device time per block without a CUDA graph",
    "cpu": "wall time per block",
}
ONLY_WALL_TIME = "wall time per block, since no CUDA graph could capture it"
COLUMNS = ("", "verdict", "error", "µs", "±", "speed-up", "no graph µs", "plain µs", "TFLOP/s", "GB/s", "roofline")
DISPENSABLE = ("GB/s", "TFLOP/s", "±", "plain µs")  # in the order that a narrow terminal loses them
GAP = 2

Row = dict[str, Text]


def render(result: Result, width: int) -> Group:
    table = table_of(rows_of(result), COLUMNS, left=("", "verdict"), dispensable=DISPENSABLE, width=width)
    return Group(heading(result), table, *notes(result))


def table_of(
    rows: Sequence[Row],
    columns: Iterable[str],
    left: Container[str],
    wrapping: Container[str] = ("",),
    dispensable: Iterable[str] = (),
    width: int = 0,
) -> Group:
    """The columns that hold anything. Dispensable ones go until it fits `width`, and a line then names them."""
    widths = {column: max(len(row.get(column, "")) for row in rows) for column in columns}
    widths = {column: GAP + max(longest, len(column)) for column, longest in widths.items() if longest}
    dropped = []
    for column in dispensable:
        if sum(widths.values()) > width and column in widths:
            del widths[column]
            dropped.append(column)
    grid = grid_of(widths, left, wrapping)
    for row in rows:
        grid.add_row(*(row.get(column, "") for column in widths))
    return Group(grid, Text(f"A wider terminal also shows {', '.join(dropped)}.", "dim")) if dropped else Group(grid)


def grid_of(columns: Iterable[str], left: Container[str], wrapping: Container[str] = ("",)) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        grid.add_column(column, justify="left" if column in left else "right", no_wrap=column not in wrapping)
    return grid


def legend_of(meanings: Mapping[str, str]) -> list[Text]:
    width = max([8, *map(len, meanings)])
    return [Text(f"{term:{width}} {meaning}", "dim") for term, meaning in meanings.items()]


def heading(result: Result) -> Text:
    return Text.assemble((f"{result.title}\n", "bold"), weights_and_device(result))


def weights_and_device(result: Result) -> str:
    name, layer = result.checkpoint.name, result.checkpoint.layer
    if isinstance(layer, int):
        name += f", block {layer}"
    elif name == "random":
        name = " ".join(filter(None, [name, result.model.get("model_type"), f"weights, seed {result.seed}"]))
    return f"{name}, on {result.device.name}"


def rows_of(result: Result) -> list[Row]:
    """The candidate, its spans, and then the baselines from the fastest down."""
    candidate, *baselines = result.runs
    baselines.sort(key=lambda run: run.time.median_us if run.time else float("inf"))
    rows = [run_row(candidate, None)]
    for span in candidate.spans:
        name = Text.assemble(f"  {stage_name(stages_of(span.steps))} ", (f"({span.ran_by})", "dim"))
        rows.append({"": name, "error": error_cell(span.check), **time_cells(span.time, span.rates)})
    gap: list[Row] = [{}] if baselines and candidate.spans else []
    return rows + gap + [run_row(run, candidate) for run in baselines]


def run_row(run: Run, candidate: Run | None) -> Row:
    row = {
        "": Text(run.name, "bold"),
        "verdict": Text(run.verdict, COLOURS[run.verdict]),
        "error": error_cell(run.check),
        **time_cells(run.time, run.rates),
    }
    if run.plain_call and run.timing != "cpu":
        row["plain µs"] = Text(figure(run.plain_call.median_us))
    if run.no_graph:
        row["no graph µs"] = Text(figure(run.no_graph.median_us))
    if candidate:
        row["speed-up"] = gain_cell(candidate, run)
    return row


def gain_cell(candidate: Run, baseline: Run) -> Text:
    if not (gain := speed_up(candidate, baseline)):
        return Text()
    return Text(f"{gain.ratio:.2f}×", "green" if gain.ratio > 1 else "red") if gain.significant else Text("no change")


def error_cell(check: Check | None) -> Text:
    if check is None:
        return Text()
    error = "NaN" if check.error is None else f"{check.error:.2f}" if check.error < 100 else f"{check.error:.0e}"
    return Text(f"{error}/{check.allowance:g}", "bold red" if check.share > 1 else "")


def time_cells(time: Time | None, rates: Rates | None) -> Row:
    if time is None or rates is None:
        return {}
    cells = {
        "µs": figure(time.median_us),
        "±": spread(time),
        "TFLOP/s": figure(rates.tflops) if rates.tflops else "",
        "GB/s": figure(rates.gb_per_s),
        "roofline": f"{rates.roofline_share:.0%}" if rates.roofline_share else "",
    }
    return {column: Text(text) for column, text in cells.items()}


def spread(time: Time) -> str:
    return f"{max(abs(end - time.median_us) for end in time.interval_us) / time.median_us:.1%}"


def reason_line(run: Run) -> Text:
    return Text.assemble((f"{run.name}: {run.verdict}. ", COLOURS[run.verdict]), run.reason or "")


def roofline_meaning(peak: Peak) -> str:
    return f"share of the speed that {peak.tflops:g} TFLOP/s and {peak.gb_per_s:g} GB/s allow"


def method(run: Run) -> str:
    return ONLY_WALL_TIME if run.has_only_wall_time else METHODS[str(run.timing)]


def tried(result: Result) -> str:
    other_shapes = result.trials == "all"
    checks = {
        "this shape": True,
        "odd lengths": other_shapes,
        "outliers, huge scores": True,
        "causality": result.case.causal and (other_shapes or result.case.seq > 1),
        "repeated calls": True,
        "uneven and full caches": result.case.context and other_shapes,
        "padding up to tile edges": result.case.padding and other_shapes,
        "compute-sanitizer": result.candidate.sanitized,
    }
    return ", ".join(name for name, was_tried in checks.items() if was_tried)


def notes(result: Result) -> Iterator[Text]:
    candidate, peak = result.candidate, result.device.peak
    legend = {}
    if any(run.check for run in result.runs):
        legend["error"] = "rounding units from Hugging Face in float64 / allowed, in the worst check"
        if (moved := candidate.format_error) is not None:
            legend["error"] += ". The reference has the dequantised values"
            case = result.case
            formats = [case.matmul] * case.precision.is_quantised + [f"the {case.kv_dtype} cache"] * bool(case.kv_dtype)
            legend["format"] = (
                f"{' with '.join(formats)} itself moves a token's update by {moved:.1%}. That is not judged"
            )
        if result.thorough and candidate.verdict == "pass":
            legend["tried"] = tried(result)
    in_graphs = (run for run in result.runs if run.timing == "graph")
    if timed := next(in_graphs, None) or next((run for run in result.runs if run.timing), None):
        clock = f", SM clock {timed.sm_clock_mhz} MHz" if timed.sm_clock_mhz else ""
        legend["µs ±"] = f"{method(timed)}: median, 95% interval{clock}"
        if candidate.time and len(candidate.spans) > 1:
            legend["stages"] = "each is timed alone, back to back, so they need not add up to the block"
            if result.case.repack:
                legend["stages"] += ". They leave the repacking out"
        if any(speed_up(candidate, run) for run in result.runs[1:]):
            legend["speed-up"] = f"how many times as fast {candidate.name} is as that row"
        if any(run.no_graph for run in result.runs):
            legend["no graph"] = "device time per block of plain calls, queued while the card is kept busy"
        if timed.timing != "cpu":
            legend["plain µs"] = "wall time per block without a graph, host overhead included"
        if result.case.repack:
            legend["repacked"] = "by block.refresh(), whose Python counts in wall times. See also task=judge"
        if peak:
            legend["roofline"] = roofline_meaning(peak)
    yield from legend_of(legend)
    for run in result.runs:
        if run.reason:
            yield reason_line(run)
            if run.diagnosis and (run is candidate or not candidate.diagnosis):
                yield from diagnosis_lines(run.diagnosis)
        elif run.timing == "stream":
            compared = "plain calls" if run.has_only_wall_time else "times without a graph"
            yield Text(f"{run.name}: {method(run)}. Its speed-up compares {compared}.", "yellow")
        yield from (Text(f"{run.name}: {notice}", "yellow") for notice in run.notices)
