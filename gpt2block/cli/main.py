"""The program: from arguments to an exit status."""

import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpt2block.cli import arguments, compose, folders
from gpt2block.cli.execute import COULD_NOT_RUN, Outcome, execute
from gpt2block.cli.progress import progress
from gpt2block.cli.resolve import Build, check, resolve
from gpt2block.cli.schema import Config
from gpt2block.cli.table import render
from gpt2block.cli.usage import usage
from gpt2block.job import Job, Refusal

INTERRUPTED = 128 + signal.SIGINT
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
        points = compose.points(command)
        configs = [point.config for point in points]
        if any(config.task.name == "report" for config in configs):
            return report(configs[0], command, out)
        if alone := next((config for config in configs if config.task.module), None):
            return hand_over(alone, command, program, out, err)
        with progress(err):
            if command.launcher:
                from gpt2block.cli import launcher

                requests = launcher.prepare(command, configs, program)
            else:
                jobs = [resolve(config, program) for config in configs]
    except ValueError as error:
        return refuse(error, err)
    try:
        with folders.claimed(configs[0].out, len(points), command.sweep) as places:
            work: Sequence[Job | Build | Outcome]
            if command.launcher:
                err.print(f"Waiting for the jobs under {command.launcher}...")
                work = launcher.launch(command, requests, places, program)
            else:
                work = jobs
            return go_through(work, points, places, command.sweep, out, err)
    except Refusal as error:
        return refuse(error, err)


def go_through(
    work: Sequence[Job | Build | Outcome],
    points: Sequence[compose.Point],
    places: Sequence[Path],
    is_sweep: bool,
    out: Console,
    err: Console,
) -> int:
    """Runs what a launcher has not run already, shows each outcome, and sums them up."""
    statuses, rows = [], []
    for number, (item, point, folder) in enumerate(zip(work, points, places, strict=True)):
        if is_sweep:
            out.rule(Text(" ".join([f"job {number}", *map("=".join, point.swept.items())])), align="left")
        if isinstance(item, Build):
            statuses.append(build(item, folder))
            continue
        with progress(err):
            outcome = execute(item, folder) if isinstance(item, Job) else item
        show(outcome, out, err)
        statuses.append(outcome.exit_status)
        rows.append((number, point.swept, outcome.result))
    if is_sweep and rows:
        from gpt2block.cli import sweep

        out.rule("sweep", align="left")
        out.print(sweep.render(rows))
    if reported := [places[n] for n, _, result in rows if result and (is_sweep or result.job.profile != "none")]:
        from gpt2block.cli import reporting

        try:
            reporting.write(reported, places[0].parent if is_sweep else places[0], out)
        except ValueError as error:
            statuses.append(refuse(error, err))
    return max(statuses)


def show(outcome: Outcome, out: Console, err: Console) -> None:
    if (result := outcome.result) and result.job.ablation:
        from gpt2block.cli import ablation

        out.print(ablation.render(result, result.job.ablation, out.width))
    elif result and result.job.all_layers:
        from gpt2block.cli import layers

        out.print(layers.render(result))
    elif result:
        out.print(render(result, out.width))
    if result and any(run.timeline or run.counters or run.tiles for run in result.runs):
        from gpt2block.cli import kernels

        out.print(kernels.render(result))
    show_faults_and_files(outcome, out, err)


def show_faults_and_files(outcome: Outcome, out: Console, err: Console) -> None:
    for fault in outcome.faults:
        refuse(fault, err)
    for file in outcome.written:
        out.print(Text(f"Wrote {file}"), soft_wrap=True)


def report(config: Config, command: arguments.Command, out: Console) -> int:
    if command.sweep:
        raise Refusal("task=report is not swept. Leave -m out, and name several runs as in runs=old,new.")
    check(config)
    from gpt2block.cli import reporting

    reporting.on_request(config.runs, config.out, out)
    return 0


def hand_over(config: Config, command: arguments.Command, program: str, out: Console, err: Console) -> int:
    if command.sweep:
        raise Refusal(f"task={config.task.name} is not swept. Leave -m out.")
    check(config)
    status: int = importlib.import_module(str(config.task.module)).run(config, program, out, err)
    return status


def build(request: Build, folder: Path) -> int:
    from gpt2block.build import task  # imports PyTorch, which every other task leaves to its worker

    case = request.case
    return task.run(
        request.impl, request.swaps, request.spec, batch=case.batch, seq=case.seq, context=case.context, folder=folder
    )


def refuse(error: ValueError | str, err: Console) -> int:
    err.print(Text.assemble(("error: ", "bold red"), str(error)), soft_wrap=True)
    return COULD_NOT_RUN
