"""The program: from arguments to an exit status."""

import signal
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from gpt2block.cli import arguments, compose, schema
from gpt2block.cli.usage import usage
from gpt2block.core.errors import UsageError
from gpt2block.report.load import load
from gpt2block.report.terminal import comparisons
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.result import COULD_NOT_RUN
from gpt2block.tasks import TASKS, bench, report
from gpt2block.tasks.common.task import Outcome

INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    program = "python run.py" if Path(sys.argv[0]).name == "run.py" else "gpt2block"
    if {"-h", "--help"} & set(argv):
        print(usage(program))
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
    configs = [point.config for point in points]
    tasks = [TASKS[config.task.name] for config in configs]
    for config, task in zip(configs, tasks, strict=True):
        if command.sweep and not task.sweeps:
            raise UsageError(f"task={config.task.name} is not swept. Leave -m out.")
        schema.check(config)
    with terminal.progress():
        if command.launcher:
            from gpt2block.cli import launcher  # imports Hydra's plugins

            prepared = launcher.prepare(command, configs, program)
        else:
            prepared = [task.prepare(config, program) for config, task in zip(configs, tasks, strict=True)]
    with tasks[0].folder(configs[0].out, len(points), command.sweep) as folders:
        outcomes: Iterable[Outcome]
        if command.launcher:
            terminal.err.print(f"Waiting for the jobs under {command.launcher}...")
            outcomes = (
                bench.shown(outcome, terminal) for outcome in launcher.launch(command, prepared, folders, program)
            )
        else:
            outcomes = (
                task.run(one, folder, terminal) for task, one, folder in zip(tasks, prepared, folders, strict=True)
            )
        return go_through(iter(outcomes), points, folders, command.sweep, terminal)


def go_through(
    outcomes: Iterator[Outcome],
    points: Sequence[compose.Point],
    folders: Sequence[Path],
    is_sweep: bool,
    terminal: Terminal,
) -> int:
    """Taking an outcome runs its job and prints its tables. A sweep or a profile also gets a report."""
    statuses, rows, reported = [], [], []
    for number, (point, folder) in enumerate(zip(points, folders, strict=True)):
        if is_sweep:
            terminal.out.rule(Text(" ".join([f"job {number}", *map("=".join, point.swept.items())])), align="left")
        outcome = next(outcomes)
        terminal.error(*outcome.faults)
        terminal.wrote(*outcome.written)
        statuses.append(outcome.status)
        if TASKS[point.config.task.name].launches:
            rows.append((number, point.swept, outcome.result))
        if outcome.result and (is_sweep or point.config.profile.name != "none"):
            reported.append(folder)
    if is_sweep and rows:
        terminal.out.rule("sweep", align="left")
        terminal.out.print(comparisons.sweep_table(rows))
    if reported:
        terminal.wrote(report.write(load(reported), folders[0].parent if is_sweep else folders[0]))
    return max(statuses)
