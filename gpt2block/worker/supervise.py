"""Runs a job in a worker, and restarts that without any contender that kills or hangs it. Never touches CUDA."""

import logging
from dataclasses import replace

from gpt2block.job import Job, Refusal
from gpt2block.result import Input, Machine, Result, Run
from gpt2block.worker.messages import Crashed, Doing, Ending, Logged, Refused, Settled, Started, Uncapturable
from gpt2block.worker.process import Steps, Worker, started

log = logging.getLogger(__name__)

BUILD_SECONDS = 900  # the time limit once a contender has logged that it is compiling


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
        self._steps, self._doing = Steps(), Doing("Starting")

    def run(self) -> Result:
        while left := tuple(c for name, c in self._contenders.items() if name not in self._settled):
            self._begin(Doing("Importing PyTorch"))
            with started("gpt2block.worker.main", replace(self._job, contenders=left), self._job) as worker:
                ending = self._follow(worker)
                last = self._doing
                self._begin(Doing("Finishing"))
            if isinstance(ending, Refused):
                raise Refusal(ending.reason)
            if isinstance(ending, Crashed | Uncapturable):
                self._blame(last, ending)
        self._begin(self._doing)
        assert self._machine
        runs = tuple(self._settled[name] for name in self._contenders)
        return Result(self._job, self._machine, runs, self._steps.seconds, self._input)

    def _blame(self, last: Doing, ending: Crashed | Uncapturable) -> None:
        if (name := last.contender) is None:
            raise Refusal(f"The run stopped at the step '{last.text}'. {ending.reason}")
        if isinstance(ending, Uncapturable):
            log.warning("%s cannot run in a CUDA graph (%s), so its plain calls are timed.", name, ending.reason)
            self._contenders[name] = replace(self._contenders[name], capturable=False)
        else:
            self._settled[name] = Run(name, "error", ending.reason)

    def _follow(self, worker: Worker) -> Ending:
        limit = self._job.timeout
        while True:
            match message := worker.receive(self._steps, limit if self._doing.contender else None):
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
        self._doing = doing
        self._steps.begin(doing.text)
