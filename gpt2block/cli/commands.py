"""Carries out a command: from its arguments to --help, or to its jobs and their exit status."""

import errno
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from rich.text import Text

from gpt2block.cli import arguments, compose, launcher, schema
from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints import locate
from gpt2block.report.format import assignments
from gpt2block.report.load import load
from gpt2block.report.terminal import comparisons
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.folders import unwritable
from gpt2block.results.job import Case, Job
from gpt2block.results.result import CORRECT, COULD_NOT_RUN
from gpt2block.tasks import TASKS, bench, report
from gpt2block.tasks.common.task import Config, Outcome, Task, Workload, keys_of, program


def perform(argv: Sequence[str]) -> int:
    terminal = Terminal()
    try:
        if {"-h", "--help"} & set(argv):
            terminal.line("\n".join(usage()))  # in one piece, for a pager that quits early
            status = CORRECT
        else:
            status = run(arguments.parse(argv), terminal)
    except UsageError as error:
        terminal.error(error)
        status = COULD_NOT_RUN
    if failure := terminal.failure:
        terminal.error(f"Standard output cannot be written ({failure.strerror}), so the rest went to standard error.")
        return status or COULD_NOT_RUN
    return status


def run(command: arguments.Command, terminal: Terminal) -> int:
    """Checks every job of a sweep before it starts the first. The exit status is the highest of theirs."""
    points = compose.points(command)
    for point in points:
        if command.sweep and not point.task.sweeps:
            raise UsageError(f"task={point.config.task.name} is not swept. Leave -m out.")
        schema.check(point.config)
    modes = [cast(bench.AttemptConfig, point.config) for point in points]  # a composed config is every task's at once
    watches = any(mode.watch for mode in modes)
    if watches and command.sweep:
        raise UsageError("watch=true repeats one job, and -m asks for several. Leave one of them out.")
    if any(mode.json for mode in modes):
        terminal.keep_output_for_json()
    locate.pretrained_folder.cache_clear()
    with terminal.progress():
        if command.launcher:
            prepared = launcher.prepare(command, points)
        else:
            prepared = [point.task.prepare(point.config) for point in points]
    with points[0].task.folder(points[0].config.out, len(points), command.sweep) as folders:
        if watches:
            from gpt2block.cli.watch import watch  # nothing else needs watchfiles

            return watch(points[0], cast(Job, prepared[0]), folders[0], terminal)
        launched = None
        if command.launcher:
            terminal.err.print(f"Waiting for the jobs under {command.launcher}...")
            launched = launcher.launch(command, launcher.LaunchedJobs(prepared, folders))
        statuses, rows, reported = [], [], []
        for number, (point, job, folder) in enumerate(zip(points, prepared, folders, strict=True)):
            if command.sweep:
                terminal.out.rule(Text(f"job {number} {assignments(point.swept)}".rstrip()), align="left")
            if launched:
                outcome = bench.shown(launched[number], terminal)
            else:
                outcome = outcome_of(point.task, job, folder, terminal)
            terminal.error(*outcome.faults)
            terminal.wrote(*outcome.written)
            if outcome.result:
                terminal.result(outcome.result)
            statuses.append(outcome.status)
            if command.sweep and point.task.launches:
                rows.append((number, point.swept, outcome.result))
            if outcome.result and outcome.written and (command.sweep or point.config.profile.name != "none"):
                reported.append(folder)
        if rows:
            terminal.out.rule("sweep", align="left")
            terminal.out.print(comparisons.sweep_table(rows))
        if reported:
            terminal.wrote(report.write(load(reported), folders[0].parent if command.sweep else folders[0]))
    return max(statuses)


def outcome_of(task: Task[Any, Any], job: Any, folder: Path, terminal: Terminal) -> Outcome:
    """One job's failure stops no other of a sweep."""
    try:
        return task.run(job, folder, terminal)
    except UsageError as error:
        fault = str(error)
    except OSError as error:  # the machine's fault, and a traceback would add nothing
        fault = explained(error, folder)
    except Exception:
        fault = traceback.format_exc().rstrip()
    return Outcome(COULD_NOT_RUN, faults=(fault,))


def explained(error: OSError, out: Path) -> str:
    """A full disk names no file. It is taken for that of `out`, since the caches have messages of their own."""
    is_in_out = error.filename and Path(str(error.filename)).is_relative_to(out)
    if is_in_out or (not error.filename and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return str(unwritable(error.filename or out, error))
    return f"The system refused: {error}"


def usage() -> Iterator[str]:
    yield "Verifies a GPT-2 block against Hugging Face, and times it.\n"
    yield f"Usage: {program()} [-m] [key=value ...]\n"
    for task in TASKS.values():
        for example, effect in task.examples.items():
            yield f"  # {effect}\n  {program()} {example}".rstrip()
    for name, key in keys_of(Config).items():
        if key.section:
            yield f"\n{key.section}"
        yield f"  {name:17}{key.help}"
        yield from choices(name)
    yield f"  {'hydra/launcher':17}with -m: submitit_local or submitit_slurm, set up by hydra.launcher.NAME"
    yield "\nExit status: 0 correct, 1 a wrong result, 2 could not run."


def choices(group: str) -> Iterator[str]:
    if group == "gpu":
        yield f"    {', '.join(schema.options()[group])}"
        return
    for name, option in schema.options().get(group, {}).items():
        yield f"    {name:15}{described(option) if isinstance(option, Workload) else option.summary}"
        if group == "task":
            yield from (f"      {own:13}{key.help}" for own, key in TASKS[name].own_keys.items())


def described(workload: Workload) -> str:
    settings = {name: getattr(workload, name) for name in ("batch", "seq", "causal", "dtype", "context", "repack")}
    return Case(**settings, page_size=workload.page_size, matmul=workload.matmul or workload.dtype).title(
        workload.width
    )
