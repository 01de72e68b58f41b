"""Renders what the judge found: the candidate's margin in each case, and then every entry's time."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpt2block.report.terminal.table import COLOURS, grid_of, legend_of, reason_line, run_row, table_of
from gpt2block.results.result import Result
from gpt2block.results.run import Margin
from gpt2block.tasks.leetgpu.challenge import TOLERANCE
from gpt2block.tasks.leetgpu.request import JudgeRequest, account

LANGUAGES = {"cuda": "CUDA", "triton": "Triton", "torch": "PyTorch"}


def render(request: JudgeRequest, result: Result) -> Group:
    candidate = request.entries[0]
    seeds = request.seeds_of(candidate)
    built = f" for {candidate.target}" if candidate.target else ", interpreted" if request.interprets(candidate) else ""
    drawn = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
    title = f"{candidate.name} ({LANGUAGES[candidate.language]}{built})\n"
    heading = Text.assemble((title, "bold"), f"{drawn}, on {result.device.name}")
    return Group(heading, cases(request), times(result), *legend(result), *notes(request, result))


def cases(request: JudgeRequest) -> Table:
    grid = grid_of(("case", "error", "verdict"), left=("case", "verdict"))
    found = request.margins(request.entries[0]).values()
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


def times(result: Result) -> Group:
    rows = []
    for run in result.runs:
        error = Text(share_cell(run.check.error if run.check else None))
        rows.append(run_row(run, None if run is result.candidate else result.candidate) | {"error": error})
    wanted = ("", "verdict", "error", "µs", "±", "speed-up", "plain µs", "TFLOP/s")
    return table_of(rows, wanted, left=("", "verdict"))


def legend(result: Result) -> list[Text]:
    meanings = {"error": f"the worst element, as a share of the {TOLERANCE:g} + {TOLERANCE:g} × |answer| allowed"}
    if timed := [run for run in result.runs if run.time]:
        clock = f", SM clock {timed[0].sm_clock_mhz} MHz" if timed[0].sm_clock_mhz else ""
        kind = "device" if result.device.arch else "wall"
        meanings["µs ±"] = f"{kind} time per call at {result.case.seq} tokens: median, 95% interval{clock}"
        if result.candidate.time and len(timed) > 1:
            meanings["speed-up"] = f"how many times as fast {result.candidate.name} is as that row"
        if result.device.arch:
            meanings["plain µs"] = "wall time per call, host overhead included"
    return legend_of(meanings)


def notes(request: JudgeRequest, result: Result) -> Iterator[Text]:
    gating = {case.name for case in (*request.cases, request.timed) if case.gates_timing}
    for entry, run in zip(request.entries, result.runs, strict=True):
        if run.reason:
            yield reason_line(run)
        for margin in request.margins(entry).values():
            if not margin.decides and not margin.passed:
                untimed = " So it gets no time." if margin.trial in gating else ""
                yield Text.assemble((f"{run.name}: warning. ", "yellow"), account(margin), untimed)
        if request.interprets(entry) and run.verdict == "pass":
            yield Text(f"{run.name}: Triton's interpreter is too slow for the long cases and the timing.", "yellow")
        elif result.device.arch and run.time and run.time == run.plain_call:
            yield Text(f"{run.name}: it works outside the default stream's order, so its µs are wall time.", "yellow")
