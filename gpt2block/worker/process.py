"""Starts a worker, alone or under a tool, listens to it and ends it. Never touches CUDA."""

import contextlib
import math
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, Any

from gpt2block.native.tools import ToolError
from gpt2block.worker.messages import Request, Stopped

EXIT_SECONDS = 5
POLL_SECONDS = 0.2
LONGEST_ALARM = 2**31 - 1
BOOT = "import sys; sys.path[:] = sys.argv[2:]; from gpt2block.worker.main import main; main(sys.argv[1])"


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
    greeting: object  # sent once it has called
    connection: Connection | None = None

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
        raise subprocess.TimeoutExpired(self.process.args, timeout=0)

    def _accept(self) -> None:
        """Messages are pickles, so only this user's processes are heard, and root's for a tool run through sudo."""
        caller, _ = self.server.accept()
        with caller:
            _, user, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user in (os.geteuid(), 0):
                self.connection = Connection(caller.detach())
                self.connection.send(self.greeting)


@contextlib.contextmanager
def started(request: Request, tool: Tool | None = None, output: IO[bytes] | int = 2) -> Iterator[Worker]:
    """What it prints goes to `output`, and so stays out of the table. On leaving, it and its children are gone."""
    address = f"gpt2block-{secrets.token_hex(16)}"
    python = [sys.executable, "-c", BOOT, address, *(entry or "." for entry in sys.path)]
    on_gpu = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "TRITON_INTERPRET": "0"}
    environment = os.environ | (on_gpu if request.job.device else {"CUDA_VISIBLE_DEVICES": ""})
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
        alarm = min(math.ceil(tool.limit), LONGEST_ALARM) if tool else 0
        worker = Worker(process, server, greeting=(request, alarm))
        try:
            yield worker
        finally:
            # A tool is asked first, so that it can end the process that it launched.
            for number in (signal.SIGTERM, signal.SIGKILL) if tool else (signal.SIGKILL,):
                with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(EXIT_SECONDS)
            if worker.connection:
                worker.connection.close()


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"It ended the process with exit status {status}."
    hint = " That usually means that the host ran out of memory." if -status == signal.SIGKILL else ""
    return f"The process was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"
