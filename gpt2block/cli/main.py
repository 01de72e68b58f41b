"""The program: from arguments to an exit status."""

import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from gpt2block.cli import arguments, compose, launcher, schema
from gpt2block.cli.usage import usage
from gpt2block.core.errors import UsageError
from gpt2block.report.format import assignments
from gpt2block.report.load import load
from gpt2block.report.terminal import comparisons
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.result import COULD_NOT_RUN
from gpt2block.tasks import bench, report

INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    program = "python run.py" if Path(sys.argv[0]).name == "run.py" else "gpt2block"
    if {"-h", "--help"} & set(argv):
        print(*usage(program), sep="\n")
        return 0
    terminal = Terminal()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        return run(arguments.parse(argv), program, terminal)
    except KeyboardInterrupt:
        terminal.err.print("Interrupted.")
        return INTERRUPTED
    except UsageError as error:
        terminal.error(error)
    except Exception:  # left alone, it would exit as a wrong result does
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, previous)
    return COULD_NOT_RUN


def run(command: arguments.Command, program: str, terminal: Terminal) -> int:
    """Checks every job of a sweep before it starts the first. The exit status is the highest of theirs."""
    points = compose.points(command)
    for point in points:
        if command.sweep and not point.task.sweeps:
            raise UsageError(f"task={point.config.task.name} is not swept. Leave -m out.")
        schema.check(point.config)
    with terminal.progress():
        if command.launcher:
            prepared = launcher.prepare(command, points, program)
        else:
            prepared = [point.task.prepare(point.config, program) for point in points]
    with points[0].task.folder(points[0].config.out, len(points), command.sweep) as folders:
        launched = None
        if command.launcher:
            terminal.err.print(f"Waiting for the jobs under {command.launcher}...")
            launched = launcher.launch(command, launcher.LaunchedJobs(prepared, folders, program))
        statuses, rows, reported = [], [], []
        for number, (point, job, folder) in enumerate(zip(points, prepared, folders, strict=True)):
            if command.sweep:
                terminal.out.rule(Text(f"job {number} {assignments(point.swept)}".rstrip()), align="left")
            outcome = bench.shown(launched[number], terminal) if launched else point.task.run(job, folder, terminal)
            terminal.error(*outcome.faults)
            terminal.wrote(*outcome.written)
            statuses.append(outcome.status)
            if command.sweep and point.task.launches:
                rows.append((number, point.swept, outcome.result))
            if outcome.result and (command.sweep or point.config.profile.name != "none"):
                reported.append(folder)
        if rows:
            terminal.out.rule("sweep", align="left")
            terminal.out.print(comparisons.sweep_table(rows))
        if reported:
            terminal.wrote(report.write(load(reported), folders[0].parent if command.sweep else folders[0]))
    return max(statuses)
