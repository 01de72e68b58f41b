"""Times entries against each other. They take no stream, so no graph can capture them: the host runs ahead instead."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from gpt2block import cards
from gpt2block.job import Card
from gpt2block.leetgpu.examine import wait
from gpt2block.leetgpu.hearing import Finding, Margin, Timing
from gpt2block.leetgpu.loading import Solver
from gpt2block.leetgpu.problems import Problem
from gpt2block.timing.estimate import estimate
from gpt2block.timing.race import BLOCKS, LAYERS, ON_CPU

LONGEST_LAP_US = 50_000  # a slow entry gets fewer calls
HOLD_CYCLES_PER_US = 3000  # above any SM clock, so a hold outlasts the time that the host takes to queue a lap


class Lap:
    """Calls made back to back, each with its own copy of the weights, which so come from device memory."""

    def __init__(self, solver: Solver, problem: Problem, calls: int) -> None:
        self._solver, self._problem, self.calls = solver, problem, calls
        self._x = problem.x.clone()
        self._buffers = [(torch.full_like(self._x, torch.nan), problem.weights.clone()) for _ in range(calls)]
        self.wait()

    def run(self) -> None:
        with self._solver.turn():
            for output, weights in self._buffers:
                self._solver.solve(self._x, output, weights, len(self._x))

    def wait(self) -> None:
        wait(self._x)

    def wall_us(self) -> float:
        """Per call, from an idle device to an idle device."""
        self.wait()
        start = time.perf_counter()
        self.run()
        self.wait()
        return (time.perf_counter() - start) * 1e6 / self.calls

    def device_us(self, wall_us: float, meanwhile: Callable[[], object]) -> float:
        """Per call. Time that the card stands idle because the entry synchronises is counted."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._hold(wall_us)
        start.record()
        self.run()
        end.record()
        meanwhile()
        self.wait()
        return float(start.elapsed_time(end)) * 1e3 / self.calls

    def keeps_stream_order(self, wall_us: float) -> bool:
        """Whether events on the default stream enclose all the work: none starts before x is there, or ends late."""
        self._x.fill_(torch.nan)
        self.poison()
        self._hold(wall_us)
        self._x.copy_(self._problem.x)
        self.run()
        last, first = self._buffers[-1][0].clone(), self._buffers[0][0].clone()
        self.wait()
        return self._problem.margin(first).passed and self._problem.margin(last).passed

    def poison(self) -> None:
        for output, _ in self._buffers:
            output.fill_(torch.nan)
        self.wait()

    def margin(self) -> Margin:
        return max((self._problem.margin(output) for output, _ in self._buffers), key=Margin.severity)

    def _hold(self, wall_us: float) -> None:
        torch.cuda._sleep(int(min(wall_us * self.calls, LONGEST_LAP_US) * HOLD_CYCLES_PER_US))


def lap_for(solver: Solver, problem: Problem) -> Lap:
    """A lap that has been run once."""
    lap = Lap(solver, problem, 1)
    lap.wall_us()
    if problem.x.is_cuda:
        lap = Lap(solver, problem, min(max(int(LONGEST_LAP_US / lap.wall_us()), 1), LAYERS))
        lap.wall_us()
    return lap


def race(
    solvers: Mapping[str, Solver], problem: Problem, card: Card | None, announce: Callable[[str], None]
) -> list[Finding]:
    """`announce` is told whose turn it is. An entry whose timed calls wrote a wrong result gets no time."""
    laps, ordered = {}, {}
    for name, solver in solvers.items():
        announce(name)
        lap = laps[name] = lap_for(solver, problem)
        ordered[name] = card is not None and lap.keeps_stream_order(lap.wall_us())
        lap.poison()

    names, schedule = list(laps), BLOCKS if card else ON_CPU
    read_clock = cards.clock_reader(card) if card else lambda: None
    wall: dict[str, list[float]] = {name: [] for name in names}
    device: dict[str, list[float]] = {name: [] for name in names}
    clocks: dict[str, list[int | None]] = {name: [] for name in names}
    for round_ in range(schedule.rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            announce(name)
            time.sleep(schedule.rest)
            wall[name].append(laps[name].wall_us())
            if ordered[name]:
                device[name].append(laps[name].device_us(wall[name][-1], lambda: clocks[name].append(read_clock())))  # noqa: B023

    findings = []
    for name, lap in laps.items():
        margin, known = lap.margin(), [clock for clock in clocks[name] if clock]
        times = estimate(device[name] or wall[name]), estimate(wall[name])
        timing = Timing(*times, statistics.median_low(known) if known else None)
        findings.append(Finding(name, margin, timing if margin.passed else None))
    return findings
