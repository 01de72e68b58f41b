"""task=ladder: a job for each ladder, and then its table, its chart and its CSV file."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import BLOCK, SWAPS
from gpt2block.profiling import ncu
from gpt2block.report.terminal import profile
from gpt2block.report.terminal.console import Terminal
from gpt2block.results import folders
from gpt2block.results.job import Job
from gpt2block.results.result import CORRECT, COULD_NOT_RUN, WRONG
from gpt2block.tasks.common.jobs import case_of, choose_device, execute, job_of
from gpt2block.tasks.common.task import Config, Outcome, Task, key, program
from gpt2block.tasks.ladder import table
from gpt2block.tasks.ladder.ladders import LADDERS
from gpt2block.tasks.ladder.table import LadderResult, panel_of
from gpt2block.worker import devices
from gpt2block.worker.messages import Progress, Request, Session, Stopped
from gpt2block.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

CSV = "ladder.csv"


@dataclass
class CopyRequest(Request):
    """Times a copy of a LayerNorm's input, as a stage is timed. It is no LayerNorm, so no job would verify it.

    Its finding is the `Time` of the driver's copy or of a kernel's. Which is faster depends on the size.
    """

    def serve(self, session: Session) -> None:
        import torch

        from gpt2block.core.precision import torch_dtype
        from gpt2block.timing.calls import copies, repeats
        from gpt2block.timing.timers import SPANS, GraphTimer, interleave

        job = self.job
        shape = job.case.batch * job.case.seq, job.model.hparams.width
        x = torch.randn(shape, dtype=torch_dtype(job.case.dtype), device=session.device)
        calls = copies(job, ("ln_1",)) * repeats(job, ("ln_1",))

        def by_driver() -> None:
            for _ in range(calls):
                x.clone()

        def by_kernel() -> None:
            for _ in range(calls):
                x.mul(1)

        timers = [("copy", GraphTimer(run, calls, session.device)) for run in (by_driver, by_kernel)]
        interleave(timers, SPANS, lambda owner: session.announce("Timing a copy", owner))
        session.report(min((timer.time for _, timer in timers), key=lambda time: time.median_us))

    def record_crash(self, step: Progress, stopped: Stopped) -> bool:
        raise UsageError(f"A copy could not be timed, so the rungs stand alone. {stopped.reason}")


@dataclass
class LadderConfig(Config):
    ladder: str | None = key(None, f"{', '.join(LADDERS)}; default: all", "name")


def prepare(config: LadderConfig) -> dict[str, Job]:
    """By ladder."""
    dtypes = dtypes_of(config)
    if (device := choose_device(config.gpu)) is None:
        raise UsageError(
            "task=ladder times CUDA kernels, and this run is on the CPU. Without a GPU a rung can still be compiled:"
            f"\n  {program()} task=build gpu=h100 impl=eager qkv=ladder.naive"
        )
    by_dtype = {dtype: job_of(replace(config, dtype=dtype, matmul=dtype), device, ()) for dtype in set(dtypes.values())}
    if (family := next(iter(by_dtype.values())).model.family.name) != "gpt2":
        raise UsageError(f"The rungs are GPT-2's kernels, and this is a {family} block. Leave the model's keys out.")
    return {name: replace(by_dtype[dtype], variants=LADDERS[name].variants) for name, dtype in dtypes.items()}


def run(jobs: dict[str, Job], root: Path, terminal: Terminal) -> Outcome:
    """The exit status is the highest of the ladders'. A rung that does not cover the card is listed, and no fault."""
    with contextlib.ExitStack() as claims:
        places = {name: claims.enter_context(folders.claimed(str(root / name), 1, sweep=False))[0] for name in jobs}
        statuses = [run_ladder(name, job, places[name], terminal) for name, job in jobs.items()]
    if all(status is None for status in statuses):
        raise UsageError("No rung covers this card and case. The reasons are above.")
    return Outcome(max(status or CORRECT for status in statuses))


def dtypes_of(config: LadderConfig) -> dict[str, str]:
    """The ladders to run, each with its type. A `dtype` that the user gives leaves out those that lack it."""
    if config.ladder is not None:
        require_choice("ladder", config.ladder, LADDERS)
    names = [config.ladder] if config.ladder else list(LADDERS)
    case = case_of(config, on_gpu=True)
    if case.context or case.repack:
        raise UsageError(f"The rungs have no cache and repack once, so leave workload={config.workload.name} out.")
    if config.matmul not in (None, case.dtype):
        raise UsageError(f"The rungs multiply in the storage type, so leave matmul={config.matmul} out.")
    choices = {name: LADDERS[name].dtypes for name in names}
    if config.dtype is None and config.matmul is None:
        return {name: case.dtype if case.dtype in own else own[0] for name, own in choices.items()}
    if chosen := {name: case.dtype for name, own in choices.items() if case.dtype in own}:
        return chosen
    offer = f"dtype={' or dtype='.join(choices[names[0]])}"
    raise UsageError(f"ladder={names[0]} does not run in {case.dtype}. Leave dtype and matmul out, or use {offer}.")


def run_ladder(name: str, job: Job, folder: Path, terminal: Terminal) -> int | None:
    """Gives its exit status, or None if it has no rung for this card and case."""
    ladder = LADDERS[name]
    with terminal.progress():
        log.info("Measuring the %s ladder", name)
        outcome = execute(job, folder)
        if not (result := outcome.result):
            terminal.error(*outcome.faults)
            return COULD_NOT_RUN
        copying = CopyRequest(job)
        if ladder.library is None and any(run.time for run in result.runs):
            try:
                with devices.holding(job.device):
                    Supervisor(copying).run()
            except UsageError as error:
                outcome = replace(outcome, faults=(*outcome.faults, str(error)))
    copy = next(iter(copying.findings), None)
    counters = ncu.read(folder / ncu.EXPORT) if any(run.counters for run in result.runs) else []
    panels = tuple(panel_of(ladder, stage, job, result, copy, counters) for stage in ladder.stages or (None,))
    measured = LadderResult(ladder, result, panels)
    terminal.out.print(table.render(measured, terminal.out.width))
    if any(run.timeline for run in result.runs):
        terminal.out.print(profile.render(result))
    terminal.wrote(*outcome.written)
    try:
        from gpt2block.tasks.ladder import chart  # matplotlib is slow to import, and needs a cache that it can write

        if outcome.written:
            terminal.wrote(table.write_csv(measured, folder / CSV), *chart.write(measured, folder))
    except OSError as error:
        outcome = replace(outcome, faults=(*outcome.faults, str(folders.unwritable(folder, error))))
    terminal.error(*outcome.faults)
    verdicts = {run.verdict for run in result.runs}
    if "fail" in verdicts:
        return WRONG
    if "error" in verdicts or outcome.faults:
        return COULD_NOT_RUN
    return CORRECT if any(rung.verdict == "pass" for rung in measured.panels[0].rungs) else None


TASK = Task(
    summary="time the rungs from a naive kernel to ours",
    config=LadderConfig,
    prepare=prepare,
    run=run,
    takes=("profile",),
    refuses=("impl", *SWAPS, BLOCK, "params", "launch", "vs"),
    because="picks its own kernels (to try one rung in the block, leave task out and type qkv=ladder.naive)",
)
