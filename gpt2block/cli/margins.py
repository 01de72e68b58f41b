"""Renders what the judge found: the subject's margin in each case, and then every entry's time."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpt2block.cli.table import COLOURS, grid_of, legend_of, reason_line, run_row
from gpt2block.leetgpu.challenge import TOLERANCE
from gpt2block.leetgpu.hearing import Hearing, Margin
from gpt2block.leetgpu.ruling import account
from gpt2block.result import Result

LANGUAGES = {"cuda": "CUDA", "triton": "Triton", "torch": "PyTorch"}


def render(hearing: Hearing, result: Result) -> Group:
    subject, seeds = hearing.entries[0], hearing.seeds_of(hearing.entries[0])
    built = f" for {subject.target}" if subject.target else ", interpreted" * hearing.interprets(subject)
    drawn = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
    title = f"{subject.name} ({LANGUAGES[subject.language]}{built})\n"
    heading = Text.assemble((title, "bold"), f"{drawn}, on {result.machine.device}")
    return Group(heading, cases(hearing), times(result), *legend(result), *notes(hearing, result))


def cases(hearing: Hearing) -> Table:
    grid = grid_of(("case", "error", "verdict"), left=("case", "verdict"))
    found = hearing.margins(hearing.entries[0]).values()
    for decides, title in ((True, "the challenge's"), (False, "beyond the challenge")):
        if group := [margin for margin in found if margin.decides == decides]:
            grid.add_row(title, style="bold")
        for margin in group:
            grid.add_row(f"  {margin.trial}", share_cell(margin.share), verdict_cell(margin))
    return grid


def share_cell(share: float | None) -> str:
    return "" if share is None else f"{share:.3f}" if share < 10 else f"{share:.3g}"


def verdict_cell(margin: Margin) -> Text:
    verdict = "pass" if margin.passed else "warning" if not margin.decides else "error" if margin.crashed else "fail"
    return Text(verdict, COLOURS.get(verdict, "yellow"))


def times(result: Result) -> Table:
    subject, rows = result.runs[0], []
    for run in result.runs:
        error = Text(share_cell(run.check.error if run.check else None))
        rows.append(run_row(run, None if run is subject else subject) | {"error": error})
    wanted = ("", "verdict", "error", "µs", "±", "speed-up", "plain µs", "TFLOP/s")
    columns = [column for column in wanted if any(row.get(column) for row in rows)]
    grid = grid_of(columns, left=("", "verdict"))
    for row in rows:
        grid.add_row(*(row.get(column, "") for column in columns))
    return grid


def legend(result: Result) -> list[Text]:
    meanings = {"error": f"the worst element, as a share of the {TOLERANCE:g} + {TOLERANCE:g} × |answer| allowed"}
    if timed := [run for run in result.runs if run.time]:
        clock = f", SM clock {timed[0].sm_clock_mhz} MHz" if timed[0].sm_clock_mhz else ""
        kind = "device" if result.job.card else "wall"
        meanings["µs ±"] = f"{kind} time per call at {result.job.case.seq} tokens: median, 95% interval{clock}"
        if result.runs[0].time and len(timed) > 1:
            meanings["speed-up"] = f"how many times as fast {result.runs[0].name} is as that row"
        if result.job.card:
            meanings["plain µs"] = "wall time per call, host overhead included"
    return legend_of(meanings)


def notes(hearing: Hearing, result: Result) -> Iterator[Text]:
    vouching = {trial.name for trial in (*hearing.trials, hearing.timed) if trial.vouches}
    for entry, run in zip(hearing.entries, result.runs, strict=True):
        if run.reason:
            yield reason_line(run)
        for margin in hearing.margins(entry).values():
            if not margin.decides and not margin.passed:
                untimed = " So it gets no time." * (margin.trial in vouching)
                yield Text.assemble((f"{run.name}: warning. ", "yellow"), account(margin), untimed)
        if hearing.interprets(entry) and run.verdict == "pass":
            yield Text(f"{run.name}: Triton's interpreter is too slow for the long cases and the timing.", "yellow")
        elif result.job.card and run.time and run.time == run.plain_call:
            yield Text(f"{run.name}: it works outside the default stream's order, so its µs are wall time.", "yellow")
