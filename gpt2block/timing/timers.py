"""The timers, and the one loop that interleaves them. A timer measures a batch of calls made back to back."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gpt2block.native import torch_private
from gpt2block.results.run import Time
from gpt2block.results.stats import estimate
from gpt2block.user_kernels import settings

Action = Callable[[], object]
ReadClock = Callable[[], int | None]  # the card's SM clock in MHz, where the driver tells

HEAD_START_US = 300  # for the host to queue two renewals of the inputs
LONGEST_HOLD_US = 50_000
HOLD_CYCLES_PER_US = 3000  # above any SM clock, so a hold outlasts the time that the host takes to queue a batch


@dataclass(frozen=True)
class Schedule:
    rounds: int
    rest: float = 0  # seconds before each turn, so that none inherits the heat and power debt of the one before
    patience: float = math.inf  # seconds in samples, after which it ends as soon as every time is precise


FEWEST_ROUNDS = 7
PRECISE = 0.005  # of a median: how far its interval may reach on either side
BLOCKS = Schedule(rounds=25, rest=0.01, patience=0.1)
SPANS = Schedule(rounds=11, rest=0.002, patience=0.1)
PLAIN_CALLS = Schedule(rounds=7, rest=0.002)
ON_CPU = Schedule(rounds=11)


class CaptureError(RuntimeError):
    """A CUDA graph could not capture the calls. That leaves PyTorch's allocator unfit for further timing."""


class HostTimer:
    """Wall time, from an idle device to an idle device.

    `run` makes `calls` calls. `renew` gives them new inputs before each run, and is not timed.
    """

    def __init__(self, run: Action, calls: int, device: torch.device, renew: Action = lambda: None) -> None:
        self.run = run
        self.renew = renew
        self.calls = calls
        self._on_gpu = device.type == "cuda"
        self.samples: list[float] = []
        self.clocks: list[int | None] = []

    def measure(self, read_clock: ReadClock = lambda: None) -> float:
        """Microseconds per call."""
        self.renew()
        self.wait()
        start = time.perf_counter()
        self.run()
        self.wait()
        elapsed = time.perf_counter() - start
        self.clocks.append(read_clock())
        return elapsed * 1e6 / self.calls

    def wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    @property
    def time(self) -> Time:
        return estimate(self.samples)

    @property
    def median_us(self) -> float:
        """It can be zero, which `time` refuses."""
        return statistics.median(self.samples)

    @property
    def is_precise(self) -> bool:
        return min(self.samples) > 0 and all(abs(end / self.median_us - 1) <= PRECISE for end in self.time.interval_us)

    @property
    def wall_time(self) -> Time:
        return self.time

    @property
    def sm_clock_mhz(self) -> int | None:
        known = [clock for clock in self.clocks if clock]
        return statistics.median_low(known) if known else None

    def _between_events(self, read_clock: ReadClock) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self.run()
        end.record()
        self.clocks.append(read_clock())  # while the card is still busy
        self.wait()
        return float(start.elapsed_time(end)) * 1e3 / self.calls


class GraphTimer(HostTimer):
    """Device time of the same calls, replayed from a CUDA graph."""

    def __init__(self, run: Action, calls: int, device: torch.device, renew: Action = lambda: None) -> None:
        graph = torch.cuda.CUDAGraph()
        super().__init__(graph.replay, calls, device, renew)
        self._captured = run  # holds the tensors that the graph points to
        # A stream per graph: cuBLAS keeps a workspace per stream, and PyTorch may free it along with a graph.
        stream = torch.cuda.Stream()
        renew()
        self.wait()
        with torch.cuda.stream(stream):  # whatever is set up on first use must not be set up during the capture
            run()
        self.wait()
        renew()
        self.wait()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # the audit finds out why
                with torch.cuda.graph(graph, stream=stream):
                    run()
        except RuntimeError as error:
            raise CaptureError(str(error.__context__ or error).strip().partition("\n")[0]) from error

    def measure(self, read_clock: ReadClock = lambda: None) -> float:
        hold_stream(HEAD_START_US)
        self.renew()
        self.run()  # wakes the card, and keeps it busy while the host queues the replay that counts
        self.renew()
        return self._between_events(read_clock)


class StreamTimer(HostTimer):
    """Device time of calls without a graph. A spinning kernel holds the stream while the host queues them.

    Time that the card stands idle because a call synchronises is counted. Each turn also takes the wall time.
    """

    def __init__(self, run: Action, calls: int, device: torch.device, renew: Action = lambda: None) -> None:
        super().__init__(run, calls, device, renew)
        self.wall_samples: list[float] = []

    def measure(self, read_clock: ReadClock = lambda: None) -> float:
        self.wall_samples.append(super().measure())
        self.renew()
        hold_stream(self.wall_samples[-1] * self.calls)
        return self._between_events(read_clock)

    @property
    def wall_time(self) -> Time:
        return estimate(self.wall_samples)


def hold_stream(microseconds: float) -> None:
    torch_private.spin(int(min(microseconds, LONGEST_HOLD_US) * HOLD_CYCLES_PER_US))


def interleave(
    timers: Sequence[tuple[str | None, HostTimer]],
    schedule: Schedule,
    on_turn: Callable[[str | None], None],
    read_clock: ReadClock = lambda: None,
) -> None:
    """Every timer takes one sample a round, and each round starts with the next. `on_turn` gets its owner's name."""
    for round_ in range(schedule.rounds):
        measured_us = sum(sum(timer.samples) * timer.calls for _, timer in timers)
        is_late = round_ >= FEWEST_ROUNDS and measured_us > schedule.patience * 1e6
        if is_late and all(timer.is_precise for _, timer in timers):
            return
        first = round_ % len(timers)
        for owner, timer in (*timers[first:], *timers[:first]):
            on_turn(owner)
            time.sleep(schedule.rest)
            with settings.discarding():
                timer.samples.append(timer.measure(read_clock))
