"""watch=true: an attempt for each save, until Ctrl-C."""

import contextlib
import os
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

import watchfiles

from gpt2block.cli.compose import Point
from gpt2block.core.errors import UsageError
from gpt2block.report.load import load
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.folders import RESULT
from gpt2block.results.job import Job
from gpt2block.results.result import COULD_NOT_RUN
from gpt2block.tasks import bench, report
from gpt2block.tasks.common.attempts import SOURCE, Attempts, Source, used_by
from gpt2block.tasks.common.task import Outcome
from gpt2block.worker.stamps import Stamps, stamps

POLL_MS = 1000  # for a save that the system does not announce, as on a network file system


def watch(point: Point, job: Job, root: Path, terminal: Terminal) -> int:
    """Gives the last attempt's exit status."""
    named = {file.path: file.name for variant in job.variants for file in variant.files.values()}
    if not named:
        raise UsageError("watch=true waits for a file of yours, and none is named. Add one, as in attention=mine.py.")
    attempts = Attempts(root.resolve().name)

    def watched() -> set[Path]:
        return {*(used for path in named for used in used_by(path)), *attempts.workers.imported}

    status = None
    with contextlib.closing(attempts.workers):
        try:
            while True:
                before = stamps(watched())
                number = attempts.history.count + 1
                terminal.out.rule(f"attempt {number}", align="left")
                folder = root / str(number)
                try:
                    with terminal.progress():
                        job = point.task.prepare(point.config)  # which fixes the files' versions
                        outcome = attempts.run(job, folder)
                except UsageError as error:
                    outcome = Outcome(COULD_NOT_RUN, faults=(str(error),))
                status = outcome.status
                show(outcome, job, folder, terminal)
                if terminal.failure:  # whoever read the output has gone
                    break
                terminal.note(f"Watching {', '.join(named.values())}. Save to run again, or press Ctrl-C to stop.")
                wait_for_save(watched, stamps(attempts.workers.imported) | before)
        except KeyboardInterrupt:
            if status is None:
                raise
    if any(root.glob(f"*/{RESULT}")):
        terminal.wrote(report.write(load([root]), root))
    return status


def show(outcome: Outcome, job: Job, folder: Path, terminal: Terminal) -> None:
    bench.shown(outcome, terminal)
    terminal.error(*outcome.faults)
    terminal.wrote(*outcome.written)
    if not (result := outcome.result):
        return
    terminal.result(result)
    if outcome.written and job.profile != "none":
        terminal.wrote(report.write(load([folder]), folder))
    if result.attempt and (best := result.attempt.best) and best.block.significant and best.block.ratio < 1:
        kept, place = folder.with_name(str(best.number)) / SOURCE, os.path.relpath(Source.of(job.variants[0]).root)
        if kept.exists():
            terminal.line(f"To go back to attempt {best.number}: {shlex.join(['cp', '-r', f'{kept}/.', place])}")


def wait_for_save(watched: Callable[[], Collection[Path]], before: Stamps) -> None:
    """Watches folders, since many editors save by renaming a new file. A save during the last attempt counts too."""

    def is_saved() -> bool:
        now = stamps(watched())
        return any(before.get(path) != stamp for path, stamp in now.items())

    if is_saved():
        return
    folders = {next(folder for folder in path.parents if folder.is_dir()) for path in watched()}
    events = watchfiles.watch(*folders, watch_filter=None, recursive=False, rust_timeout=POLL_MS, yield_on_timeout=True)
    with contextlib.closing(events):
        next(changes for changes in events if is_saved())
