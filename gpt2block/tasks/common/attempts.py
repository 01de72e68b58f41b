"""One job after another on warm workers, each kept with its source and set against those before it."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.native import nvcc
from gpt2block.results import folders
from gpt2block.results.history import History
from gpt2block.results.job import Job, Variant
from gpt2block.results.result import COULD_NOT_RUN, Result
from gpt2block.results.run import Run
from gpt2block.tasks.common.jobs import execute
from gpt2block.tasks.common.task import Outcome
from gpt2block.user_kernels.files import KernelFile, is_unchanged
from gpt2block.user_kernels.sources import python_sources
from gpt2block.worker.benchmark import run_job
from gpt2block.worker.warm import WarmWorkers

SOURCE = "source"  # in an attempt's folder


@dataclass(frozen=True)
class Source:
    """The candidate's files, with their helpers and headers."""

    root: Path
    texts: dict[Path, bytes]  # by their paths from `root`

    @classmethod
    def of(cls, variant: Variant) -> "Source":
        here = Path.cwd()
        paths = [
            path
            for file in variant.files.values()
            for path in used_by(file.path)
            if path.parent != nvcc.INCLUDE and (path.is_relative_to(here) or path.is_relative_to(file.path.parent))
        ]
        is_here = all(path.is_relative_to(here) for path in paths)
        root = here if is_here else Path(os.path.commonpath([path.parent for path in paths]))
        texts = {}
        for path in paths:
            with contextlib.suppress(OSError):  # it has just been saved, which the attempt will report
                texts[path.relative_to(root)] = path.read_bytes()
        return cls(root, texts)

    def write(self, folder: Path) -> None:
        for path, text in self.texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(text)


def used_by(path: Path) -> list[Path]:
    """The file and what it imports or includes, as far as that can be read now."""
    try:
        return [
            found.resolve() for found in (nvcc.dependencies(path) if path.suffix == ".cu" else python_sources(path))
        ]
    except (OSError, UsageError):
        return [path]


class Attempts:
    def __init__(self, series: str) -> None:
        self.history = History(series)
        self.workers = WarmWorkers()

    def run(self, job: Job, folder: Path) -> Outcome:
        """The card is locked for this call only."""
        source = Source.of(job.variants[0])
        outcome = execute(job, folder, self._measure)
        self.workers.add_spare(job)
        try:
            if outcome.written:
                source.write(folder / SOURCE)
        except OSError as error:
            faults = (*outcome.faults, str(folders.unwritable(folder / SOURCE, error)))
            return replace(outcome, status=outcome.status or COULD_NOT_RUN, faults=faults)
        return outcome

    def _measure(self, job: Job) -> Result:
        result = run_job(job, self.workers.lend)
        runs = (
            unless_saved(run, variant.files.values()) for run, variant in zip(result.runs, job.variants, strict=True)
        )
        return self.history.add(replace(result, runs=tuple(runs)))


def unless_saved(run: Run, files: Iterable[KernelFile]) -> Run:
    """A compiler may have read either version of a file that was saved meanwhile."""
    for file in files:
        with contextlib.suppress(OSError, UsageError):
            if is_unchanged(file):
                continue
        reason = f"{file}, or a file that it uses, was saved during this attempt, so it has no verdict."
        asked = {name: getattr(run, name) for name in ("impl", "swaps", "launch", "params", "files")}
        return Run(run.name, "error", reason, **asked)
    return run
