"""Keeps a worker between requests, and a spare that has done its imports and takes over after a crash."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired

from gpt2block.results.job import Job
from gpt2block.worker.messages import Idle, Request, Stopped
from gpt2block.worker.stamps import stamps
from gpt2block.worker.supervisor import Worker, spawned

log = logging.getLogger(__name__)

CLEARING_SECONDS = 30
PACKAGE = Path(__file__).parents[1]
CODE = (".py", ".cu", ".cuh", ".h")


@dataclass(frozen=True)
class Held:
    worker: Worker
    ending: contextlib.ExitStack  # closing it ends the worker


class WarmWorkers:
    """Neither worker holds the card's lock, and the spare has no CUDA context."""

    def __init__(self) -> None:
        self.imported: set[Path] = set()  # of every `Idle` so far
        self._held: list[Held] = []  # the next to serve comes first
        self._surroundings: object = None

    @contextlib.contextmanager
    def lend(self, request: Request) -> Iterator[Worker]:
        """For a `Supervisor`. The worker is kept only if it then says that it is fit for more."""
        if (now := surroundings(request.job)) != self._surroundings:
            self.close()
            self._surroundings = now
        while self._held and self._held[0].worker.process.poll() is not None:
            self._end_first()
        if not self._held:
            self._add(request.job)
        worker = self._held[0].worker
        is_fit = False
        try:
            worker.hand(request)
            yield worker
            is_fit = self._becomes_idle(worker)
        finally:
            if not is_fit:
                self._end_first()

    def add_spare(self, job: Job) -> None:
        """Between requests, so that its imports disturb no timing."""
        if len(self._held) < 2:
            self._add(job)

    def close(self) -> None:
        while self._held:
            self._end_first()

    def _becomes_idle(self, worker: Worker) -> bool:
        deadline = time.monotonic() + CLEARING_SECONDS
        message = None
        with contextlib.suppress(TimeoutExpired):
            while not isinstance(message, Idle | Stopped):
                message = worker.receive(deadline)
        if not isinstance(message, Idle):
            return False
        self.imported.update(message.imported)
        if message.unfit:
            log.warning("The next attempt gets a new worker, since %s.", message.unfit)
        return not message.unfit

    def _add(self, job: Job) -> None:
        ending = contextlib.ExitStack()
        self._held.append(Held(ending.enter_context(spawned(job.device, warm_for=job.model.family.name)), ending))

    def _end_first(self) -> None:
        self._held.pop(0).ending.close()


def surroundings(job: Job) -> object:
    """All that a worker takes over when it starts, the code of this package and its kernels included."""
    files = (Path(folder, name) for folder, _, names in os.walk(PACKAGE, followlinks=True) for name in names)
    code = stamps(file for file in files if file.suffix in CODE)
    return job.device, job.model.family.name, dict(os.environ), Path.cwd(), list(sys.path), code
