"""In the worker: tries each entry on its cases, and then times those that passed."""

import functools
from dataclasses import replace

import torch

from gpt2block.profiling.capture import Capture
from gpt2block.profiling.target import BATCHES, Target
from gpt2block.results.run import Margin
from gpt2block.results.stats import estimate
from gpt2block.tasks.leetgpu.check import Checker, Problem, ProblemMaker, Solver
from gpt2block.tasks.leetgpu.request import EntryProfileRequest, Judged, JudgeRequest
from gpt2block.timing import timers
from gpt2block.timing.timers import HostTimer, StreamTimer
from gpt2block.worker.messages import Session


def judge(request: JudgeRequest, session: Session) -> None:
    maker = ProblemMaker(session.device)
    checker = Checker()
    # An entry is loaded only once `announce` has named it, so that it takes the blame if loading crashes.
    solver_of = functools.cache(lambda entry: Solver(entry, request.interprets(entry)))

    for entry, case in request.pending():
        text = f"Judging {entry.name}"
        margins = []
        for seed in request.seeds_of(entry):
            session.announce(text)
            problem = maker.draw(case, seed)
            session.announce(text, entry.name, case)
            margins.append(checker.check(solver_of(entry), problem))
        session.report(Judged(entry.name, max(margins, key=Margin.severity)))

    if not (entries := request.to_time()):
        return
    announce = functools.partial(session.announce, f"Timing {request.timed.tokens} tokens", case=request.timed)
    announce()
    problem = maker.draw(request.timed, request.job.seed)
    batches, timed = {}, {}
    for entry in entries:
        announce(entry.name)
        batch = batches[entry.name] = warm_batch(solver_of(entry), problem)
        on_device = problem.x.is_cuda and batch.keeps_stream_order()
        timed[entry.name] = StreamTimer(batch.run, batch.timer.calls, session.device) if on_device else batch.timer
        batch.poison()
    schedule = timers.BLOCKS if request.job.device else timers.ON_CPU
    timers.interleave(list(timed.items()), schedule, announce, session.read_clock)
    for name, timer in timed.items():
        judged = Judged(name, batches[name].margin())
        if judged.margin.passed:
            plain_call = estimate(timer.wall_samples) if isinstance(timer, StreamTimer) else timer.time
            judged = replace(judged, time=timer.time, plain_call=plain_call, sm_clock_mhz=timer.sm_clock_mhz)
        session.report(judged)


def entry_targets(request: EntryProfileRequest, session: Session) -> list[Target]:
    job = request.job
    targets = []
    problem = ProblemMaker(session.device).draw(request.case, job.seed)
    for variant in job.variants:
        solver = Solver(next(entry for entry in request.entries if entry.name == variant.name), interpreted=False)
        once = SolveBatch(solver, problem, 1).timer
        steady = warm_batch(solver, problem).timer
        capture = Capture(variant.name, "stream" if job.device else "cpu", BATCHES, steady.calls)
        targets.append(Target(capture, once, None if job.profile == "ncu" else steady))
    return targets


class SolveBatch:
    """Calls made back to back, each with its own copy of the weights, so that none finds them in the L2 cache.

    An entry takes no stream, so no CUDA graph can capture them.
    """

    def __init__(self, solver: Solver, problem: Problem, calls: int) -> None:
        self._solver = solver
        self._problem = problem
        self._x = problem.x.clone()
        self._buffers = [(torch.full_like(self._x, torch.nan), problem.weights.clone()) for _ in range(calls)]
        self.timer = HostTimer(self.run, calls, self._x.device)
        self.timer.wait()

    def run(self) -> None:
        with self._solver.turn():
            for output, weights in self._buffers:
                self._solver.solve(self._x, output, weights, len(self._x))

    def keeps_stream_order(self) -> bool:
        """Whether events on the default stream enclose all the work: none starts before x is there, or ends late."""
        wall_us = self.timer.measure() * self.timer.calls
        self._x.fill_(torch.nan)
        self.poison()
        timers.hold_stream(wall_us)
        self._x.copy_(self._problem.x)
        self.run()
        last, first = self._buffers[-1][0].clone(), self._buffers[0][0].clone()
        self.timer.wait()
        return self._problem.margin(first).passed and self._problem.margin(last).passed

    def poison(self) -> None:
        for output, _ in self._buffers:
            output.fill_(torch.nan)
        self.timer.wait()

    def margin(self) -> Margin:
        return max((self._problem.margin(output) for output, _ in self._buffers), key=Margin.severity)


def warm_batch(solver: Solver, problem: Problem) -> SolveBatch:
    """One that has run once. A slow entry gets fewer calls."""
    batch = SolveBatch(solver, problem, 1)
    batch.timer.measure()
    if problem.x.is_cuda:
        calls = int(timers.LONGEST_HOLD_US / batch.timer.measure())
        batch = SolveBatch(solver, problem, min(max(calls, 1), timers.LAYERS))
        batch.timer.measure()
    return batch
