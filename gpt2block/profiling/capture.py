"""Runs the contenders that passed under a profiler, and adds what it saw to their results."""

import importlib
import logging
import math
import pickle
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpt2block.profiling import ncu, nsys, perfetto, tiles, tools
from gpt2block.profiling.script import Act, Order, ProfileError
from gpt2block.profiling.timeline import timeline
from gpt2block.result import Result, Run
from gpt2block.worker.main import import_libraries
from gpt2block.worker.process import environment, python

log = logging.getLogger(__name__)

ORDER, ACTS = "order.pickle", "acts.pickle"
REPORTS = {"nsys": nsys.REPORT, "ncu": ncu.REPORT, "torch": perfetto.REPORT}
LAUNCHERS = {"nsys": nsys.launcher, "ncu": ncu.launcher}
OVERHEAD_SECONDS = 120  # for imports, and for a profiler to write its report
LONGEST_ALARM = 2**31 - 1


@dataclass(frozen=True)
class Profiled:
    result: Result
    report: Path | None  # for the profiler's own viewer
    faults: tuple[str, ...]


def profile(result: Result, folder: Path) -> Profiled:
    job = result.job
    passed = tuple(
        replace(contender, capturable=run.timing != "stream")
        for contender, run in zip(job.contenders, result.runs, strict=True)
        if run.verdict == "pass"
    )
    if not passed:
        return Profiled(result, None, ("No contender passed, so there is nothing to profile.",))
    limit = OVERHEAD_SECONDS + job.timeout * len(passed)
    return observe(Order(replace(job, contenders=passed), folder, limit), result)


def observe(order: Order, result: Result) -> Profiled:
    """Whatever goes wrong, the result keeps its times and the folder keeps what the profiler wrote."""
    job, runs, faults, start = order.job, {run.name: run for run in result.runs}, [], time.monotonic()
    try:
        log.info("Profiling with %s", job.profile)
        outcome, acts = record(order)
        log.info("Reading the profile")
        if outcome.status or not acts:
            faults.append(f"The run under profile={job.profile} did not finish. {outcome}")
        elif job.profile == "tiles" and not any(act.tiles for act in acts):
            faults.append(f"No contender ran as a single launch, so there are no tiles to show. {tiles.ADVICE}")
        add = reader(order, outcome)
        for act in acts:
            try:
                runs[act.name] = add(runs[act.name], act)
            except ProfileError as error:
                faults.append(str(error))
    except ProfileError as error:
        faults.append(str(error))
    seconds = {**result.seconds, "Profiling": time.monotonic() - start}
    report = order.folder / REPORTS[job.profile] if job.profile in REPORTS else None
    result = replace(result, runs=tuple(runs.values()), seconds=seconds)
    return Profiled(result, report if report and report.exists() else None, tuple(faults))


def record(order: Order) -> tuple[tools.Outcome, list[Act]]:
    launcher = LAUNCHERS[order.job.profile](order.folder) if order.job.profile in LAUNCHERS else []
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / ORDER).write_bytes(pickle.dumps(order))
        command = [*launcher, *python(__name__, "watched", scratch)]
        outcome = tools.execute(command, order.limit + OVERHEAD_SECONDS, environment(order.job))
        acts = Path(scratch) / ACTS
        return outcome, pickle.loads(acts.read_bytes()) if acts.exists() else []


def reader(order: Order, outcome: tools.Outcome) -> Callable[[Run, Act], Run]:
    if order.job.profile == "tiles":
        return lambda run, act: replace(run, tiles=tiles.middle_block(act.tiles, act.calls)) if act.tiles else run
    if order.job.profile == "ncu":
        rows = ncu.read(ncu.export(order.folder, outcome, order.limit))
        return lambda run, act: replace(run, counters=ncu.counters(rows, act))
    if order.job.profile == "nsys":
        trace = nsys.read(nsys.export(order.folder, outcome, order.limit))
    else:
        trace = perfetto.read(order.folder / perfetto.REPORT)
    return lambda run, act: replace(run, timeline=timeline(trace, act))


def watched(scratch: str) -> None:
    """The entry point of the profiled process."""
    order: Order = pickle.loads((Path(scratch) / ORDER).read_bytes())
    signal.alarm(min(math.ceil(order.limit), LONGEST_ALARM))  # under nsys it is a daemon's child, out of our reach
    import_libraries(lambda message: None)
    importlib.import_module(order.target).perform(order, Path(scratch) / ACTS)
