"""Runs the entries that were timed under a profiler, and adds what it saw to their results."""

from dataclasses import replace
from pathlib import Path

from gpt2block.leetgpu.hearing import Hearing
from gpt2block.profiling.capture import OVERHEAD_SECONDS, Profiled, observe
from gpt2block.profiling.script import Order
from gpt2block.result import Result


def profile(hearing: Hearing, result: Result, folder: Path) -> Profiled:
    names = {run.name for run in result.runs if run.time}
    if not (timed := tuple(entry for entry in hearing.entries if entry.name in names)):
        return Profiled(result, None, ("No entry was timed, so there is nothing to profile.",))
    limit = OVERHEAD_SECONDS + hearing.job.timeout * len(timed)
    return observe(
        Order(hearing.job, folder, limit, "gpt2block.leetgpu.target", replace(hearing, entries=timed)), result
    )
