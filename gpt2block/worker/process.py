"""Starts a worker, listens to it and ends it. Never touches CUDA."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from gpt2block.job import Job
from gpt2block.worker.messages import Crashed

log = logging.getLogger(__name__)

EXIT_SECONDS = 5
POLL_SECONDS = 0.2


class Steps:
    """Logs each step of a run, and adds up the seconds that they take."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._text, self._since = "Starting", time.monotonic()

    def begin(self, text: str) -> None:
        now = time.monotonic()
        self.seconds[self._text] += now - self._since
        if text != self._text:
            log.info("%s", text)
        self._text, self._since = text, now

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen[bytes]
    pipe: Connection

    def receive(self, steps: Steps, limit: float | None) -> Any:
        """Its next message, or `Crashed` if it dies first, or if the step that it is at takes `limit` seconds."""
        while not self.pipe.poll(POLL_SECONDS):
            if self.process.poll() is not None and not self.pipe.poll():  # a child of its own still holds the pipe
                return Crashed(cause_of_death(self.process.returncode))
            if limit is not None and steps.elapsed > limit:
                self.process.kill()
                return Crashed(f"It gave no answer in {limit:g} s and was stopped. If it is just slow, raise timeout=.")
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            return Crashed(cause_of_death(self.process.wait()))


def python(module: str, function: str, argument: object) -> list[str]:
    """The command that calls a function on one string, in a Python that imports from where this one does."""
    boot = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import {function}; {function}(sys.argv[1])"
    return [sys.executable, "-c", boot, str(argument), *(entry or "." for entry in sys.path)]


@contextlib.contextmanager
def started(module: str, request: object, job: Job) -> Iterator[Worker]:
    """A worker in `module`'s `main`, which has been sent `request`. On leaving, it and all its children are gone."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = subprocess.Popen(
                python(module, "main", theirs.fileno()),
                env=environment(job),
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a kernel prints stays out of the table
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.send(request)
            yield Worker(process, ours)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def environment(job: Job) -> dict[str, str]:
    if job.card:
        return {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "TRITON_INTERPRET": "0"}
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"It ended the process with exit status {status}."
    hint = " That usually means that the host ran out of memory." if -status == signal.SIGKILL else ""
    return f"The process was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"
