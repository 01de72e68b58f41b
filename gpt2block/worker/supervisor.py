"""Starts a worker for a request, listens to it, and starts another after each crash or hang. Never touches CUDA."""

import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from subprocess import TimeoutExpired
from typing import IO, Any

from gpt2block.core.errors import UsageError
from gpt2block.native import guard
from gpt2block.native.tools import IF_SLOW, Exit, ToolError
from gpt2block.results.job import Device
from gpt2block.results.result import Input, Machine, Result
from gpt2block.results.run import Run
from gpt2block.worker.messages import Building, Progress, Request, Stopped

log = logging.getLogger(__name__)

BUILD_SECONDS = 900  # a step's time limit once nvcc has started in it
TOOL_SECONDS = 120  # for the worker's imports under a tool, and again for the tool to write its report
EXIT_SECONDS = 5
POLL_SECONDS = 0.2
LONGEST_ALARM = 2**31 - 1
BOOT = "import sys; sys.path[:] = sys.argv[3:]; from gpt2block.worker.main import main; main(*sys.argv[1:3])"


@dataclass(frozen=True)
class Tool:
    """A profiler or the sanitizer. It slows every step, so one time limit holds for the whole run."""

    name: str
    prefix: Sequence[str | Path]
    limit: float  # seconds
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Worker:
    """It calls back on a socket, since a tool may have a daemon start it, which passes on no file descriptor."""

    process: subprocess.Popen[bytes]
    server: socket.socket
    greeting: object = None  # sent once it has called
    connection: Connection | None = None

    def hand(self, request: Request, alarm: int = 0) -> None:
        if self.connection:
            with contextlib.suppress(OSError):  # `receive` tells how it died
                self.connection.send((request, alarm))
        else:
            self.greeting = request, alarm

    def receive(self, deadline: float) -> Any:
        """Its next message, or `Stopped` if it dies first. Raises TimeoutExpired at `deadline`."""
        while time.monotonic() < deadline:
            has_exited = self.process.poll() is not None  # a child of its own may still hold the socket
            if wait([self.connection or self.server], 0 if has_exited else POLL_SECONDS):
                try:
                    if self.connection:
                        return self.connection.recv()
                    self._accept()
                except (EOFError, OSError):
                    return Stopped(cause_of_death(self.process.wait(deadline - time.monotonic())))
            elif has_exited:
                return Stopped(cause_of_death(self.process.returncode))
        raise TimeoutExpired(self.process.args, timeout=0)

    def _accept(self) -> None:
        """Messages are pickles, so only this user's processes are heard, and root's for a tool run through sudo."""
        caller, _ = self.server.accept()
        with caller:
            _, user, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user in (os.geteuid(), 0):
                self.connection = Connection(caller.detach())
                self.connection.send(self.greeting)


Lender = Callable[[Request], contextlib.AbstractContextManager[Worker]]  # of a worker that has been handed the request


class Supervisor:
    """Progress goes to the log, and each finding to the request and to `on_finding`."""

    def __init__(
        self, request: Request, on_finding: Callable[[Any], None] = lambda finding: None, lend: Lender | None = None
    ) -> None:
        self._lend = lend or used_once
        self._request = request
        self._on_finding = on_finding
        self._machine: Machine | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._step = Progress("Starting")
        self._since = time.monotonic()

    def run(self) -> None:
        """Raises UsageError for a failure that no variant is to blame for."""
        work_is_left = True
        while work_is_left:
            with self._lend(self._request) as worker:
                stopped = self._follow(worker)
                step = self._step
                self._begin(Progress("Finishing"))
            if stopped.bad_input and step.owner is None:
                raise UsageError(stopped.reason)
            work_is_left = stopped.reason is not None and self._request.record_crash(step, stopped)
        self._begin(self._step)

    def run_under(self, tool: Tool) -> Exit:
        """Once, whatever happens. The output goes to a file, since a daemon left behind would hold a pipe open."""
        deadline = time.monotonic() + tool.limit + TOOL_SECONDS
        with scratch_file() as file:
            try:
                with started(self._request, tool, file) as worker:
                    stopped = self._follow(worker, deadline)
                    status = worker.process.wait(deadline - time.monotonic())
            except TimeoutExpired as error:
                raise ToolError(f"{tool.name} gave no answer in {tool.limit:g} s. {IF_SLOW}") from error
            file.seek(0)
            output = file.read().decode(errors="replace")
        if stopped.reason is None or (status and stopped.reason == cause_of_death(status)):  # the status says it all
            return Exit(status, output)
        return Exit(status or 1, f"{output}\n{stopped.reason}")

    def result(self, runs: Iterable[Run], input: Input | None = None) -> Result:
        assert self._machine
        return Result.of(self._request.job, runs, self._machine, self._seconds, input)

    def _follow(self, worker: Worker, deadline: float | None = None) -> Stopped:
        """Without a deadline for the whole run, each step that has an owner has one."""
        self._begin(Progress("Starting" if worker.connection else "Importing PyTorch"))
        limit = math.inf
        while True:
            try:
                message = worker.receive(deadline or self._since + limit)
            except TimeoutExpired:
                if deadline:
                    raise
                worker.process.kill()
                return Stopped(f"It gave no answer in {limit:g} s and was stopped. {IF_SLOW}")
            match message:
                case Progress():
                    self._begin(message)
                    limit = self._request.job.timeout if message.owner else math.inf
                case Building(text):
                    log.info("%s", text)
                    limit = max(limit, BUILD_SECONDS)
                case logging.LogRecord():
                    log.log(message.levelno, "%s", message.getMessage())
                case Machine():
                    self._machine = message
                case Stopped():
                    return message
                case finding:
                    self._request.record(finding)
                    self._on_finding(finding)

    def _begin(self, step: Progress) -> None:
        now = time.monotonic()
        self._seconds[self._step.text] += now - self._since
        if step.text != self._step.text:
            log.info("%s", step.text)
        self._step, self._since = step, now


@contextlib.contextmanager
def used_once(request: Request) -> Iterator[Worker]:
    with started(request) as worker:
        yield worker
        with contextlib.suppress(TimeoutExpired):
            worker.process.wait(EXIT_SECONDS)


@contextlib.contextmanager
def started(request: Request, tool: Tool | None = None, output: IO[bytes] | int = 2) -> Iterator[Worker]:
    with spawned(request.job.device, tool, output) as worker:
        worker.hand(request, alarm=min(math.ceil(tool.limit), LONGEST_ALARM) if tool else 0)
        yield worker


@contextlib.contextmanager
def spawned(
    card: Device | None, tool: Tool | None = None, output: IO[bytes] | int = 2, warm_for: str = ""
) -> Iterator[Worker]:
    """What it prints goes to `output`, and so stays out of the table. On leaving, it and its children are gone."""
    address = f"gpt2block-{secrets.token_hex(16)}"
    python = [sys.executable, "-c", BOOT, address, warm_for, *(entry or "." for entry in sys.path)]
    # By UUID, since CUDA and NVML can count cards differently. So the card that is locked is the one that runs.
    shown = {"CUDA_VISIBLE_DEVICES": card.uuid, "TRITON_INTERPRET": "0"} if card else {"CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | shown
    with socket.create_server(f"\0{address}", family=socket.AF_UNIX) as server:
        command = [*tool.prefix, *python] if tool else python
        try:
            process = subprocess.Popen(
                command,
                env={**environment, **tool.environment} if tool else environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise ToolError(f"{command[0]} could not be started ({error.strerror}). Install it again.") from error
        worker = Worker(process, server)
        with guard.killing(process.pid):
            try:
                yield worker
            finally:
                # A tool is asked first, so that it can end the process that it launched.
                for number in (signal.SIGTERM, signal.SIGKILL) if tool else (signal.SIGKILL,):
                    with contextlib.suppress(ProcessLookupError, PermissionError, TimeoutExpired):
                        os.killpg(process.pid, number)
                        process.wait(EXIT_SECONDS)
                if worker.connection:
                    worker.connection.close()


def scratch_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError as error:
        raise ToolError(f"No temporary file can be written ({error.strerror}). Name a folder in TMPDIR.") from error


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"It ended the process with exit status {status}."
    hint = " That usually means that the host ran out of memory." if -status == signal.SIGKILL else ""
    return f"The process was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"
