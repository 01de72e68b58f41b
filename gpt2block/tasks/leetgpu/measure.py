"""In the worker: tries each entry on its cases, and then times those that earned it."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.profiling.capture import Capture
from gpt2block.profiling.target import BATCHES, Target
from gpt2block.results.run import Margin
from gpt2block.results.stats import estimate
from gpt2block.tasks.leetgpu.cases import Problem, ProblemMaker
from gpt2block.tasks.leetgpu.challenge import WIDTH
from gpt2block.tasks.leetgpu.request import Entry, EntryProfileRequest, Judged, JudgeRequest, Timing
from gpt2block.tasks.leetgpu.solver import Solver
from gpt2block.timing.timers import (
    BLOCKS,
    LAYERS,
    LONGEST_HOLD_US,
    ON_CPU,
    HostTimer,
    StreamTimer,
    hold_stream,
    interleave,
)
from gpt2block.worker.session import Session

GUARD_ROWS = 256  # behind the output: more than any tile has
ADDRESSES, ADDRESS_STEP = 2**16, 64  # in floats, which keeps cudaMalloc's alignment


def judge(request: JudgeRequest, session: Session) -> None:
    maker, checker = ProblemMaker(session.device), Checker()
    solvers: dict[str, Solver] = {}

    def take_turn(entry: Entry, text: str, problem: Problem) -> Solver:
        """The entry takes the blame from before it is loaded."""
        session.announce(text, entry.name, problem.case)
        if entry.name not in solvers:
            solvers[entry.name] = Solver(entry, request.interprets(entry))
        return solvers[entry.name]

    for entry, case in request.pending():
        text, margins = f"Judging {entry.name}", []
        for seed in request.seeds_of(entry):
            session.announce(text)
            problem = maker.draw(case, seed)
            margins.append(checker.check(take_turn(entry, text, problem), problem))
        session.report(Judged(entry.name, max(margins, key=Margin.severity)))

    if not (entries := request.to_time()):
        return
    text = f"Timing {request.timed.tokens} tokens"
    session.announce(text)
    problem = maker.draw(request.timed, request.job.seed)
    batches, timers = {}, {}
    for entry in entries:
        batch = batches[entry.name] = warm_batch(take_turn(entry, text, problem), problem)
        on_device = problem.x.is_cuda and batch.keeps_stream_order()
        timers[entry.name] = StreamTimer(batch.run, batch.timer.calls, session.device) if on_device else batch.timer
        batch.poison()
    schedule = BLOCKS if request.job.device else ON_CPU
    interleave(
        list(timers.items()), schedule, lambda name: session.announce(text, name, problem.case), session.read_clock
    )
    for name, timer in timers.items():
        plain_call = estimate(timer.wall_samples) if isinstance(timer, StreamTimer) else timer.time
        margin = batches[name].margin()
        session.report(
            Judged(name, margin, Timing(timer.time, plain_call, timer.sm_clock_mhz) if margin.passed else None)
        )


def entry_targets(request: EntryProfileRequest, session: Session) -> list[Target]:
    job, targets = request.job, []
    problem = ProblemMaker(session.device).draw(request.case, job.seed)
    for variant in job.variants:
        solver = Solver(next(entry for entry in request.entries if entry.name == variant.name), interpreted=False)
        once, steady = SolveBatch(solver, problem, 1).timer, warm_batch(solver, problem).timer
        capture = Capture(variant.name, "stream" if job.device else "cpu", BATCHES, steady.calls)
        targets.append(Target(capture, once, None if job.profile == "ncu" else steady))
    return targets


class Checker:
    """Gives every problem's weights a new address. Then only the case that reuses one can fail for that."""

    def __init__(self) -> None:
        self._offsets = itertools.cycle(range(0, ADDRESSES * ADDRESS_STEP, ADDRESS_STEP))
        self._arena: Tensor | None = None

    def check(self, solver: Solver, problem: Problem) -> Margin:
        case, x = problem.case, problem.x.clone()
        weights = self._place(problem.weights)
        output, guard = x.new_full((case.tokens + GUARD_ROWS, WIDTH), torch.nan).split([case.tokens, GUARD_ROWS])
        if case.reused:
            solver.call(x.neg_(), output, weights.mul_(0.5))
            x.copy_(problem.x)
            weights.copy_(problem.weights)
            output.fill_(torch.nan)
        solver.call(x, output, weights)
        margin, error = problem.margin(output), solver.last_error()  # reading it clears one that did no harm
        if not margin.passed and error:
            return replace(margin, where=f"{margin.where}, and CUDA says: {error.decode()}")
        if case.guarded and not (x.equal(problem.x) and weights.equal(problem.weights)):
            return replace(margin, share=None, where="it writes to x or to weights")
        if case.guarded and not guard.isnan().all():
            return replace(margin, share=None, where="it writes past the end of output")
        return margin

    def _place(self, weights: Tensor) -> Tensor:
        if self._arena is None:
            self._arena = weights.new_empty(len(weights) + ADDRESSES * ADDRESS_STEP)
        return self._arena.narrow(0, next(self._offsets), len(weights)).copy_(weights)


class SolveBatch:
    """Calls made back to back, each with its own copy of the weights, which so come from device memory.

    An entry takes no stream, so no CUDA graph can capture them.
    """

    def __init__(self, solver: Solver, problem: Problem, calls: int) -> None:
        self._solver, self._problem = solver, problem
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
        hold_stream(wall_us)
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
        batch = SolveBatch(solver, problem, min(max(int(LONGEST_HOLD_US / batch.timer.measure()), 1), LAYERS))
        batch.timer.measure()
    return batch
