"""Holds a hearing in a worker, and starts another after each crash or hang. Never touches CUDA.

A crash is laid at one trial and not at the whole entry, since only the challenge's own cases may fail that.
"""

from gpt2block.job import Refusal
from gpt2block.leetgpu.hearing import Finding, Hearing, Margin, Step
from gpt2block.leetgpu.ruling import ruling
from gpt2block.result import FOLDERS, Machine, Result
from gpt2block.worker.messages import Crashed, Ending, Refused, Started
from gpt2block.worker.process import Steps, Worker, started


class Supervisor:
    def __init__(self, hearing: Hearing) -> None:
        self._hearing = hearing
        self._machine: Machine | None = None
        self._steps, self._step = Steps(), Step("Starting")

    def run(self) -> Result:
        """Raises Refusal if no entry is to blame for a failure."""
        hearing = self._hearing
        while any(hearing.pending()) or hearing.racers():
            self._begin(Step("Importing PyTorch"))
            with started("gpt2block.leetgpu.worker", hearing, hearing.job) as worker:
                ending = self._follow(worker)
            if isinstance(ending, Refused):
                raise Refusal(ending.reason)
            if isinstance(ending, Crashed):
                self._blame(ending.reason)
        self._begin(self._step)
        assert self._machine
        return Result(
            hearing.job, self._machine, tuple(ruling(hearing, e) for e in hearing.entries), self._steps.seconds
        )

    def _blame(self, reason: str) -> None:
        entry, trial = self._step.entry, self._step.trial
        if entry is None or trial is None:
            raise Refusal(f"The run stopped at the step '{self._step.text}'. {reason}")
        margin = Margin(trial.name, trial.decides, None, FOLDERS.sub("", reason), crashed=True)
        self._hearing.record(Finding(entry, margin))

    def _follow(self, worker: Worker) -> Ending:
        while True:
            match message := worker.receive(self._steps, self._hearing.job.timeout if self._step.entry else None):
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
        self._step = step
        self._steps.begin(step.text)
