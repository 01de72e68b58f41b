"""`gpt2block.run`: the command line's overrides from Python, on a worker that stays for the next call."""

import atexit
import contextlib
import json
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra

from gpt2block.cli import arguments, compose, schema
from gpt2block.cli.compose import Point
from gpt2block.core.errors import UsageError
from gpt2block.results import folders
from gpt2block.tasks.bench import AttemptConfig
from gpt2block.tasks.common.attempts import Attempts

EXAMPLE = 'run("attention=mine.py", "vs=libs")'


class Series:
    """One process's calls."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.attempts = Attempts("")
        self._root: Path | None = None

    def next_folder(self) -> Path:
        if not self._root:
            try:
                self._root = folders.new_folder().absolute()
            except OSError as error:
                raise folders.unwritable(folders.RUNS, error) from error
            self.attempts.history.series = self._root.name
        return self._root / str(self.attempts.history.count + 1)

    def close(self) -> None:
        self.attempts.workers.close()
        if self._root:
            folders.remove_if_empty(self._root)


_series: dict[int, Series] = {}  # by process, since a forked child must leave its parent's workers alone


def run(*overrides: str) -> dict[str, Any]:
    """Verifies and times as the command line does with these overrides, and returns the content of `result.json`.

    It prints nothing, and keeps its worker for the next call. A kernel that is wrong, crashes or hangs gets a verdict.
    Raises ValueError for what stops a run before any kernel has run.
    """
    series = _series.setdefault(os.getpid(), Series())
    with series.lock, quiet():
        point = point_of(overrides)
        job = point.task.prepare(point.config)
        with folders.claimed(point.config.out or str(series.next_folder()), jobs=1, sweep=False) as (folder,):
            outcome = series.attempts.run(job, folder)
    if not outcome.result:
        raise UsageError("\n".join(outcome.faults))
    for fault in outcome.faults:  # of a profiler, or in writing the files
        warnings.warn(fault, stacklevel=2)
    return dict(json.loads(outcome.result.to_json()))


def point_of(overrides: tuple[str, ...]) -> Point:
    for override in overrides:
        if not isinstance(override, str):
            raise UsageError(f"run was given a {type(override).__name__}. Give a string for each key, as in {EXAMPLE}.")
    command = arguments.parse(overrides)
    if command.sweep:
        raise UsageError("run returns one result, and -m asks for several. Call it once for each.")
    with own_hydra():
        (point,) = compose.points(command)
    schema.check(point.config)
    if not issubclass(point.task.config, AttemptConfig):
        task = point.config.task.name
        raise UsageError(f"run takes task=bench, verify or ablate, and this is task={task}. Use the command line.")
    if isinstance(point.config, AttemptConfig) and point.config.watch:
        raise UsageError("run returns one result, and watch=true never ends. Leave it out, and call run again.")
    return point


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """The caller may be a Hydra application itself."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Without any handler, Python would print the log's warnings. A program that has set up logging still gets them."""
    logger, handler = logging.getLogger("gpt2block"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@atexit.register
def close() -> None:
    if series := _series.pop(os.getpid(), None):
        series.close()
