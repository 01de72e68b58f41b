"""The program: from arguments to an exit status."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpt2block.cli import arguments, compose, folders
from gpt2block.cli.progress import progress
from gpt2block.cli.resolve import Build, resolve
from gpt2block.cli.table import render
from gpt2block.cli.usage import usage
from gpt2block.job import Job, Refusal
from gpt2block.result import to_json
from gpt2block.worker.supervise import run_job

COULD_NOT_RUN, INTERRUPTED = 2, 128 + signal.SIGINT
PIPED_WIDTH = 140  # a file or a pipe has no edge to wrap the table at


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    program = "python run.py" if Path(sys.argv[0]).name == "run.py" else "gpt2block"
    if {"-h", "--help"} & set(argv):
        print(usage(program))
        return 0
    out, err = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH), Console(stderr=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        return run(argv, program, out, err)
    except KeyboardInterrupt:
        err.print("Interrupted.")
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)


def run(argv: Sequence[str], program: str, out: Console, err: Console) -> int:
    """Checks every job of a sweep before it starts the first. The exit status is the highest of theirs."""
    try:
        command = arguments.parse(argv)
        configs = compose.configs(command)
        with progress(err):
            jobs = [resolve(config, program) for config in configs]
    except ValueError as error:
        return refuse(error, err)
    try:
        with folders.claimed(configs[0].out, len(jobs), command.sweep) as places:
            statuses = []
            for number, (job, folder) in enumerate(zip(jobs, places, strict=True)):
                if command.sweep:
                    out.rule(f"job {number}", align="left")
                statuses.append(build(job) if isinstance(job, Build) else measure(job, folder, out, err))
            return max(statuses)
    except Refusal as error:
        return refuse(error, err)


def measure(job: Job, folder: Path, out: Console, err: Console) -> int:
    try:
        with progress(err):
            result = run_job(job)
    except Refusal as error:
        return refuse(error, err)
    written = folders.publish(folder, to_json(result))
    out.print(render(result, out.width))
    status = result.exit_status
    if job.profile != "none":
        from gpt2block.cli import kernels
        from gpt2block.profiling.capture import profile

        with progress(err):
            profiled = profile(result, folder)
        folders.publish(folder, to_json(profiled.result))
        out.print(kernels.render(profiled.result))
        for fault in profiled.faults:
            status = status or COULD_NOT_RUN
            refuse(Refusal(fault), err)
        if profiled.report:
            out.print(Text(f"Wrote {profiled.report}"), soft_wrap=True)
    out.print(Text(f"Wrote {written}"), soft_wrap=True)
    return status


def build(request: Build) -> int:
    from gpt2block.build import task  # imports PyTorch, which every other task leaves to its worker

    return task.run(request.impl, request.swaps, request.spec, batch=request.case.batch, seq=request.case.seq)


def refuse(error: ValueError, err: Console) -> int:
    err.print(Text.assemble(("error: ", "bold red"), str(error)), soft_wrap=True)
    return COULD_NOT_RUN
