"""How an attempt differs from the last and the best one before it."""

from rich.console import Group
from rich.text import Text

from gpt2block.core.family import stages_of
from gpt2block.report.format import figure, stage_name
from gpt2block.report.series import since
from gpt2block.report.terminal.table import Row, legend_of, table_of
from gpt2block.results.attempt import Change
from gpt2block.results.result import Result

NOISE = "the 95% intervals overlap, the change is under 2%, or the baselines moved as much"


def render(result: Result) -> Group:
    """The block, and each span that a file runs."""
    attempt, candidate = result.attempt, result.candidate
    if not (attempt and attempt.last and attempt.best and candidate.time):
        return Group()
    last, best = attempt.last, attempt.best
    columns = {f"against the last, {last.number}": last, f"against the best, {best.number}": best}
    if last.number == best.number:
        columns = {f"against the last and best, {last.number}": last}
    title = f"attempt {attempt.number}"
    changes = {column: cell(earlier.block) for column, earlier in columns.items()}
    rows: list[Row] = [{title: Text("block", "bold"), "µs": Text(figure(candidate.time.median_us)), **changes}]
    files = {file.name for file in candidate.files.values()}
    for span in candidate.spans if len(candidate.spans) > 1 else ():
        if span.time and span.ran_by in files:
            name = Text(f"  {stage_name(stages_of(span.steps))}")
            changes = {column: cell(earlier.spans.get("+".join(span.steps))) for column, earlier in columns.items()}
            rows.append({title: name, "µs": Text(figure(span.time.median_us)), **changes})
    table = table_of(rows, (title, "µs", *columns), left=(title, *columns), wrapping=columns)
    has_noise = any("noise" in row[column].plain for row in rows for column in columns)
    return Group(table, *legend_of({"noise": NOISE} if has_noise else {}))


def cell(change: Change | None) -> Text:
    if change is None:
        return Text()
    style = "" if not change.significant else "green" if change.ratio > 1 else "red"
    return Text.assemble((since(change), style), (f" (was {figure(change.earlier_us)})", "dim"))
