"""task=ladder: a job for each ladder, and then its table, its chart and its CSV file."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from gpt2block import catalog
from gpt2block.cli import folders, hardware, kernels
from gpt2block.cli.contenders import subject_of
from gpt2block.cli.execute import COULD_NOT_RUN, Outcome, execute
from gpt2block.cli.main import refuse, show_faults_and_files
from gpt2block.cli.progress import progress
from gpt2block.cli.resolve import case_of, job_of
from gpt2block.cli.schema import Config
from gpt2block.job import Job, Refusal
from gpt2block.ladder import table
from gpt2block.ladder.climb import Climb, climb_of
from gpt2block.ladder.copying import time_copy
from gpt2block.ladder.ladders import LADDERS, Ladder
from gpt2block.profiling import ncu

log = logging.getLogger(__name__)

WRONG = 1
CSV = "ladder.csv"


def run(config: Config, program: str, out: Console, err: Console) -> int:
    """The exit status is the highest of the ladders'. A rung that does not cover the card is listed, and no fault."""
    with progress(err):
        jobs = jobs_of(config, program)
    statuses = []
    with contextlib.ExitStack() as claims:
        (root,) = claims.enter_context(folders.claimed(config.out, 1, sweep=False))
        places = [claims.enter_context(folders.claimed(str(root / name), 1, sweep=False))[0] for name in jobs]
        for (name, job), folder in zip(jobs.items(), places, strict=True):
            with progress(err):
                climb, outcome = measure(LADDERS[name], job, folder)
            show(climb, outcome, folder, out, err)
            statuses.append(status_of(climb, outcome))
    if all(status is None for status in statuses):
        return refuse("No rung covers this card and case. The reasons are above.", err)
    return max(status or 0 for status in statuses)


def jobs_of(config: Config, program: str) -> dict[str, Job]:
    """By ladder. Raises a ValueError for anything that would be ignored or cannot run."""
    if subject_of(config, default_impl="").name or config.vs:
        raise Refusal(
            "task=ladder picks its own kernels, so leave out impl, vs, launch, params and the stages. "
            "To try one rung in the block, leave task out and type, for instance, qkv=ladder.naive."
        )
    dtypes = dtypes_of(config)
    if hardware.choose_card(config.gpu, program) is None:
        raise Refusal(
            "task=ladder times CUDA kernels, and this run is on the CPU. Without a GPU a rung can still be compiled:"
            f"\n  {program} task=build gpu=h100 impl=eager qkv=ladder.naive"
        )
    by_dtype = {dtype: job_of(replace(config, dtype=dtype, matmul=dtype), program) for dtype in set(dtypes.values())}
    return {name: replace(by_dtype[dtype], contenders=LADDERS[name].contenders) for name, dtype in dtypes.items()}


def dtypes_of(config: Config) -> dict[str, str]:
    """The ladders to run, each with its type. A `dtype` that the user gives leaves out those that lack it."""
    names = list(LADDERS)
    if config.ladder is not None:
        catalog.require("ladder", config.ladder, LADDERS)
        names = [config.ladder]
    case = case_of(config, on_gpu=True)
    if case.context or case.repack:
        raise Refusal(f"The rungs have no cache and repack once, so leave workload={config.workload.name} out.")
    if config.matmul not in (None, case.dtype):
        raise Refusal(f"The rungs multiply in the storage type, so leave matmul={config.matmul} out.")
    choices = {name: LADDERS[name].dtypes for name in names}
    if config.dtype is None and config.matmul is None:
        return {name: case.dtype if case.dtype in own else own[0] for name, own in choices.items()}
    if chosen := {name: case.dtype for name, own in choices.items() if case.dtype in own}:
        return chosen
    offer = " or dtype=".join(choices[names[0]])
    raise Refusal(f"ladder={names[0]} does not run in {case.dtype}. Leave dtype and matmul out, or use dtype={offer}.")


def measure(ladder: Ladder, job: Job, folder: Path) -> tuple[Climb | None, Outcome]:
    log.info("Climbing %s", ladder.name)
    outcome, copy = execute(job, folder), None
    if not (result := outcome.result):
        return None, outcome
    if ladder.library is None and any(run.time for run in result.runs):
        log.info("Timing a copy")
        try:
            copy = time_copy(job)
        except Refusal as error:
            outcome = replace(outcome, faults=(*outcome.faults, str(error)))
    counted = ncu.read(folder / ncu.EXPORT) if any(run.counters for run in result.runs) else []
    return climb_of(ladder, result, copy, counted), outcome


def show(climb: Climb | None, outcome: Outcome, folder: Path, out: Console, err: Console) -> None:
    if climb:
        from gpt2block.ladder import chart  # matplotlib is slow to import

        out.print(table.render(climb, out.width))
        if any(run.timeline for run in climb.result.runs):
            out.print(kernels.render(climb.result))
        drawn = filter(None, (table.write_csv(climb, folder / CSV), chart.write(climb, folder)))
        outcome = replace(outcome, written=(*outcome.written, *drawn))
    show_faults_and_files(outcome, out, err)


def status_of(climb: Climb | None, outcome: Outcome) -> int | None:
    """None if the ladder has no rung for this card and case."""
    if climb is None:
        return COULD_NOT_RUN
    verdicts = {run.verdict for run in climb.result.runs}
    if "fail" in verdicts:
        return WRONG
    if "error" in verdicts or outcome.faults:
        return COULD_NOT_RUN
    return 0 if any(mark.verdict == "pass" for mark in climb.panels[0].rungs) else None
