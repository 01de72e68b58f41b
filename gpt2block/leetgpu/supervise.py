"""Holds a hearing in a worker, and starts another after each crash or hang. Never touches CUDA.

A crash is laid at one trial and not at the whole entry, since only the challenge's own cases may fail that.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from gpt2block.job import Refusal
from gpt2block.leetgpu.hearing import Finding, Hearing, Margin, Step
from gpt2block.leetgpu.ruling import ruling
from gpt2block.result import FOLDERS, Machine, Result
from gpt2block.worker.messages import Crashed, Ending, Refused, Started
from gpt2block.worker.supervise import EXIT_SECONDS, POLL_SECONDS, cause_of_death, environment

log = logging.getLogger(__name__)

BOOT = "import sys; sys.path[:] = sys.argv[2:]; from gpt2block.leetgpu.worker import main; main(int(sys.argv[1]))"


class Supervisor:
    def __init__(self, hearing: Hearing) -> None:
        self._hearing = hearing
        self._machine: Machine | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._step, self._since = Step("Starting"), time.monotonic()

    def run(self) -> Result:
        """Raises Refusal if no entry is to blame for a failure."""
        hearing = self._hearing
        while any(hearing.pending()) or hearing.racers():
            self._begin(Step("Importing PyTorch"))
            with worker(hearing) as (process, pipe):
                ending = self._follow(process, pipe)
            if isinstance(ending, Refused):
                raise Refusal(ending.reason)
            if isinstance(ending, Crashed):
                self._blame(ending.reason)
        self._begin(self._step)
        assert self._machine
        return Result(hearing.job, self._machine, tuple(ruling(hearing, e) for e in hearing.entries), self._seconds)

    def _blame(self, reason: str) -> None:
        entry, trial = self._step.entry, self._step.trial
        if entry is None or trial is None:
            raise Refusal(f"The run stopped at the step '{self._step.text}'. {reason}")
        margin = Margin(trial.name, trial.decides, None, FOLDERS.sub("", reason), crashed=True)
        self._hearing.record(Finding(entry, margin))

    def _follow(self, process: subprocess.Popen[bytes], pipe: Connection) -> Ending:
        limit = self._hearing.job.timeout
        while True:
            if not pipe.poll(POLL_SECONDS):
                if process.poll() is not None and not pipe.poll():  # a child of its own still holds the pipe
                    return Crashed(cause_of_death(process.returncode))
                if self._step.entry and time.monotonic() - self._since > limit:
                    process.kill()
                    return Crashed(f"It gave no answer in {limit:g} s. If it is just slow, raise timeout=.")
                continue
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                return Crashed(cause_of_death(process.wait()))
            match message:
                case Step():
                    self._begin(message)
                case Started(machine):
                    self._machine = machine
                case Finding():
                    self._hearing.record(message)
                case _:
                    ending: Ending = message
                    return ending

    def _begin(self, step: Step) -> None:
        now = time.monotonic()
        self._seconds[self._step.text] += now - self._since
        if step.text != self._step.text:
            log.info("%s", step.text)
        self._step, self._since = step, now


@contextlib.contextmanager
def worker(hearing: Hearing) -> Iterator[tuple[subprocess.Popen[bytes], Connection]]:
    """A started worker. On leaving, it and every process that it started are gone."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", BOOT, str(theirs.fileno()), *sys.path],
                env=environment(hearing.job),
                stdin=subprocess.DEVNULL,
                stdout=2,  # what an entry prints stays out of the table
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.send(hearing)
            yield process, ours
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
