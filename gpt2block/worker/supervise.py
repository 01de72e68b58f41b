"""Runs a job in a worker, and restarts that without any contender that kills or hangs it. Never touches CUDA."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from gpt2block.job import Job, Refusal
from gpt2block.result import Input, Machine, Result, Run
from gpt2block.worker.messages import Crashed, Doing, Ending, Logged, Refused, Settled, Started, Uncapturable

log = logging.getLogger(__name__)

BOOT = "import sys; sys.path[:] = sys.argv[2:]; from gpt2block.worker.main import main; main(int(sys.argv[1]))"
BUILD_SECONDS = 900  # the time limit once a contender has logged that it is compiling
EXIT_SECONDS = 5
POLL_SECONDS = 0.2


def run_job(job: Job) -> Result:
    """Raises Refusal if the job cannot run at all. Progress goes to the log."""
    return Supervisor(job).run()


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._contenders = {contender.name: contender for contender in job.contenders}
        self._settled: dict[str, Run] = {}
        self._machine: Machine | None = None
        self._input: Input | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._doing, self._since = Doing("Starting"), time.monotonic()

    def run(self) -> Result:
        while left := tuple(c for name, c in self._contenders.items() if name not in self._settled):
            self._begin(Doing("Importing PyTorch"))
            with worker(replace(self._job, contenders=left)) as (process, pipe):
                ending = self._follow(process, pipe)
                last = self._doing
                self._begin(Doing("Finishing"))
            if isinstance(ending, Refused):
                raise Refusal(ending.reason)
            if isinstance(ending, Crashed | Uncapturable):
                self._blame(last, ending)
        self._begin(self._doing)
        assert self._machine
        runs = tuple(self._settled[name] for name in self._contenders)
        return Result(self._job, self._machine, runs, self._seconds, self._input)

    def _blame(self, last: Doing, ending: Crashed | Uncapturable) -> None:
        if (name := last.contender) is None:
            raise Refusal(f"The run stopped at the step '{last.text}'. {ending.reason}")
        if isinstance(ending, Uncapturable):
            log.warning("%s cannot run in a CUDA graph (%s), so its plain calls are timed.", name, ending.reason)
            self._contenders[name] = replace(self._contenders[name], capturable=False)
        else:
            self._settled[name] = Run(name, "error", ending.reason)

    def _follow(self, process: subprocess.Popen[bytes], pipe: Connection) -> Ending:
        limit = self._job.timeout
        while True:
            if not pipe.poll(POLL_SECONDS):
                if process.poll() is not None and not pipe.poll():  # a child of its own still holds the pipe
                    return Crashed(cause_of_death(process.returncode))
                if self._doing.contender and time.monotonic() - self._since > limit:
                    process.kill()
                    return Crashed(
                        f"It gave no answer in {limit:g} s and was stopped. If it is just slow, raise timeout=."
                    )
                continue
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                return Crashed(cause_of_death(process.wait()))
            match message:
                case Doing():
                    self._begin(message)
                    limit = self._job.timeout
                case Logged(level, text):
                    log.log(level, "%s", text)
                    limit = max(limit, BUILD_SECONDS) if level == logging.INFO else limit
                case Started(machine, origin):
                    self._machine, self._input = machine, origin
                case Settled(run):
                    self._settled[run.name] = run
                case _:
                    ending: Ending = message
                    return ending

    def _begin(self, doing: Doing) -> None:
        now = time.monotonic()
        self._seconds[self._doing.text] += now - self._since
        if doing.text != self._doing.text:
            log.info("%s", doing.text)
        self._doing, self._since = doing, now


@contextlib.contextmanager
def worker(job: Job) -> Iterator[tuple[subprocess.Popen[bytes], Connection]]:
    """A started worker. On leaving, it and every process that it started are gone."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", BOOT, str(theirs.fileno()), *sys.path],
                env=environment(job),
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a kernel prints stays out of the table
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.send(job)
            yield process, ours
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
