"""Runs the entries that were timed under a profiler, and adds what it saw to their results."""

import logging
import math
import pickle
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from gpt2block.leetgpu.hearing import Hearing
from gpt2block.profiling import tools
from gpt2block.profiling.capture import (
    ACTS,
    LAUNCHERS,
    LONGEST_ALARM,
    ORDER,
    OVERHEAD_SECONDS,
    REPORTS,
    Profiled,
    reader,
)
from gpt2block.profiling.script import Act, Order, ProfileError
from gpt2block.result import Result
from gpt2block.worker.main import import_libraries
from gpt2block.worker.supervise import environment

log = logging.getLogger(__name__)

BOOT = "import sys; sys.path[:] = sys.argv[2:]; from gpt2block.leetgpu.profile import watched; watched(sys.argv[1])"


def profile(hearing: Hearing, result: Result, folder: Path) -> Profiled:
    """Whatever goes wrong, the result keeps its times and the folder keeps what the profiler wrote."""
    job, runs, faults = hearing.job, {run.name: run for run in result.runs}, []
    if not (timed := tuple(entry for entry in hearing.entries if runs[entry.name].time)):
        return Profiled(result, None, ("No entry was timed, so there is nothing to profile.",))
    order = Order(job, folder, OVERHEAD_SECONDS + job.timeout * len(timed))
    try:
        log.info("Profiling with %s", job.profile)
        outcome, acts = record(order, replace(hearing, entries=timed))
        if outcome.status or not acts:
            faults.append(f"The run under profile={job.profile} did not finish. {outcome}")
        add = reader(order, outcome)
        for act in acts:
            try:
                runs[act.name] = add(runs[act.name], act)
            except ProfileError as error:
                faults.append(str(error))
    except ProfileError as error:
        faults.append(str(error))
    report = folder / REPORTS[job.profile]
    return Profiled(replace(result, runs=tuple(runs.values())), report if report.exists() else None, tuple(faults))


def record(order: Order, hearing: Hearing) -> tuple[tools.Outcome, list[Act]]:
    launcher = LAUNCHERS[order.job.profile](order.folder) if order.job.profile in LAUNCHERS else []
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / ORDER).write_bytes(pickle.dumps((order, hearing)))
        command = [*launcher, sys.executable, "-c", BOOT, scratch, *(entry or "." for entry in sys.path)]
        outcome = tools.execute(command, order.limit + OVERHEAD_SECONDS, environment(order.job))
        acts = Path(scratch) / ACTS
        return outcome, pickle.loads(acts.read_bytes()) if acts.exists() else []


def watched(scratch: str) -> None:
    """The entry point of the profiled process."""
    order, hearing = pickle.loads((Path(scratch) / ORDER).read_bytes())
    signal.alarm(min(math.ceil(order.limit), LONGEST_ALARM))  # under nsys it is a daemon's child, out of our reach
    import_libraries(lambda message: None)
    from gpt2block.leetgpu.target import perform

    perform(order, hearing, Path(scratch) / ACTS)
