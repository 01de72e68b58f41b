"""A hearing from start to end, inside the worker: each entry's trials, and then a race of those that earned it."""

from collections.abc import Callable

import torch

from gpt2block.leetgpu.challenge import Trial
from gpt2block.leetgpu.examine import Examiner
from gpt2block.leetgpu.hearing import Entry, Finding, Hearing, Margin, Step
from gpt2block.leetgpu.loading import Solver
from gpt2block.leetgpu.problems import Setter
from gpt2block.leetgpu.race import race
from gpt2block.worker.contest import machine, open_device
from gpt2block.worker.messages import Started


class Court:
    def __init__(self, hearing: Hearing, send: Callable[[Step | Started | Finding], None]) -> None:
        self._hearing, self._send = hearing, send
        self._solvers: dict[str, Solver] = {}
        send(Step("Opening the device"))
        self._setter, self._examiner = Setter(open_device(hearing.job)), Examiner()
        send(Started(machine(hearing.job)))

    @torch.no_grad()
    def sit(self) -> None:
        for entry, trial in self._hearing.pending():
            margins = (self._examine(entry, trial, seed) for seed in self._hearing.seeds_of(entry))
            self._report(Finding(entry.name, max(margins, key=Margin.severity)))
        if racers := self._hearing.racers():
            self._time(racers)

    def _examine(self, entry: Entry, trial: Trial, seed: int) -> Margin:
        text = f"Judging {entry.name}"
        self._send(Step(text))
        problem = self._setter.draw(trial, seed)
        return self._examiner.examine(self._call_up(entry, Step(text, entry.name, trial)), problem)

    def _time(self, racers: list[Entry]) -> None:
        job, trial = self._hearing.job, self._hearing.timed
        text = f"Timing {trial.tokens} tokens"
        self._send(Step(text))
        problem = self._setter.draw(trial, job.seed)
        solvers = {entry.name: self._call_up(entry, Step(text, entry.name, trial)) for entry in racers}
        for finding in race(solvers, problem, job.card, lambda name: self._send(Step(text, name, trial))):
            self._report(finding)

    def _call_up(self, entry: Entry, step: Step) -> Solver:
        """The entry takes the blame from before it is loaded."""
        self._send(step)
        if entry.name not in self._solvers:
            self._solvers[entry.name] = Solver(entry, self._hearing.interprets(entry))
        return self._solvers[entry.name]

    def _report(self, finding: Finding) -> None:
        self._hearing.record(finding)
        self._send(finding)
