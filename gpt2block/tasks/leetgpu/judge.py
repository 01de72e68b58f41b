"""task=judge: checks and times entries by the rules of LeetGPU's challenge."""

import functools
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.native.tools import ToolError
from gpt2block.report.terminal import profile
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.job import Case, Job, Variant, numbered
from gpt2block.tasks.common.config import Config, key
from gpt2block.tasks.common.hardware import choose_device
from gpt2block.tasks.common.jobs import profile_of, published
from gpt2block.tasks.common.task import Outcome, Task, shared_keys_but
from gpt2block.tasks.leetgpu import challenge, entries, export, table
from gpt2block.tasks.leetgpu.entries import Entry
from gpt2block.tasks.leetgpu.request import EntryProfileRequest, JudgeRequest
from gpt2block.worker import lock
from gpt2block.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

OURS, PLAIN = "gpt2block", "plain PyTorch"


@dataclass
class JudgeConfig(Config):
    solution: str | None = key(None, "the entry: a .cu or .py file. vs takes more of them", "text")
    arch: str | None = key(None, "nvcc's target, as in sm_80; default: the card's own")
    seeds: int | None = key(None, "how many to try each case with", least=1)


@dataclass(frozen=True)
class Submission:
    job: Job  # without variants
    entries: tuple[Entry, ...]  # the user's
    target: str | None
    against_ours: bool
    seeds: int


def prepare(config: JudgeConfig, program: str) -> Submission:
    if not config.solution:
        raise UsageError(f"task=judge needs solution=FILE. To get a file to start from: {program} task=new stage=solve")
    files = [Path(str(file)).expanduser() for file in (config.solution, *(f for f in config.vs or () if f != "none"))]
    device = choose_device(config.gpu, program)
    job = Job(
        variants=(),
        case=Case(batch=1, seq=challenge.TIMED.tokens, causal=False, dtype="fp32", matmul="fp32"),
        model=challenge.MODEL,
        device=device,
        seed=config.seed,
        timeout=config.timeout,
        profile=profile_of(config, device),
    )
    languages = [entries.language_of("vs" if index else "solution", file, device) for index, file in enumerate(files)]
    if not device and config.arch:
        raise UsageError(f"arch={config.arch} is for nvcc, and this run is on the CPU. Leave it out.")
    target = entries.target_of(config.arch, device) if device else None
    entered = tuple(entries.enter(*entry, target) for entry in zip(names_of(files), files, languages, strict=True))
    alone = "none" in (config.vs or ()) or (not device and languages[0] == "triton")  # the interpreter is not timed
    return Submission(job, entries=entered, target=target, against_ours=not alone, seeds=config.seeds or 1)


def run(submission: Submission, folder: Path, terminal: Terminal) -> Outcome:
    with terminal.progress(), tempfile.TemporaryDirectory() as scratch:
        entered = submission.entries
        if submission.against_ours:
            entered += (ours(submission.target, Path(scratch)),)
        job = replace(submission.job, variants=tuple(Variant(entry.name, entry.language) for entry in entered))
        request = JudgeRequest(job, entered, challenge.CASES + challenge.EXTRAS, challenge.TIMED, submission.seeds)
        with lock.holding(job.device):
            supervisor = Supervisor(request)
            supervisor.run()
            profiling = functools.partial(EntryProfileRequest, entries=entered, case=request.timed)
            outcome = published(job, supervisor.result(map(request.run_of, entered)), folder, profiling)
    assert outcome.result
    terminal.out.print(table.render(request, outcome.result), profile.render(outcome.result))
    return outcome


def names_of(files: Sequence[Path]) -> list[str]:
    """Unique, and never a whole path."""
    bare = [file.name for file in files]
    return numbered([f"{f.absolute().parent.name}/{f.name}" if bare.count(f.name) > 1 else f.name for f in files])


def ours(target: str | None, scratch: Path) -> Entry:
    if target is None:
        return entries.enter(PLAIN, challenge.STARTERS / "torch.py", "torch", None)
    cuda, triton = export.write(scratch)
    try:
        return entries.enter(OURS, cuda, "cuda", target)
    except ToolError as error:
        log.warning("Our CUDA entry cannot be built here, so our Triton entry takes its place. %s", error)
        return entries.enter(f"{OURS} in Triton", triton, "triton", None)


TASK = Task(
    summary="check and time an entry for LeetGPU",
    config=JudgeConfig,
    prepare=prepare,
    run=run,
    takes=("profile",),
    refuses=shared_keys_but("vs", "profile"),
    implied=("workload=leetgpu",),
    because="keeps to the challenge's rules",
)
