"""Has a worker serve a request, and starts another after each crash or hang. Never touches CUDA."""

import contextlib
import logging
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from subprocess import TimeoutExpired
from typing import Any

from gpt2block.core.errors import UsageError
from gpt2block.native.tools import Exit, ToolError
from gpt2block.results.result import Input, Machine, Result
from gpt2block.results.run import Run
from gpt2block.worker.messages import Building, Progress, Request, Stopped
from gpt2block.worker.process import EXIT_SECONDS, Tool, Worker, cause_of_death, started

log = logging.getLogger(__name__)

BUILD_SECONDS = 900  # a step's time limit once nvcc has started in it
TOOL_SECONDS = 120  # for the worker's imports under a tool, and again for the tool to write its report
IF_SLOW = "If it is just slow, raise timeout=."


class Supervisor:
    """Progress goes to the log, and each finding to the request and to `on_finding`."""

    def __init__(self, request: Request, on_finding: Callable[[Any], None] = lambda finding: None) -> None:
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
            with started(self._request) as worker:
                stopped = self._follow(worker)
                step = self._step
                self._begin(Progress("Finishing"))
                with contextlib.suppress(TimeoutExpired):
                    worker.process.wait(EXIT_SECONDS)
            if stopped.bad_input and step.owner is None:
                raise UsageError(stopped.reason)
            work_is_left = stopped.reason is not None and self._request.record_crash(step, stopped)
        self._begin(self._step)

    def run_under(self, tool: Tool) -> Exit:
        """Once, whatever happens. The output goes to a file, since a daemon left behind would hold a pipe open."""
        deadline = time.monotonic() + tool.limit + TOOL_SECONDS
        with tempfile.TemporaryFile() as file:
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
        self._begin(Progress("Importing PyTorch"))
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
