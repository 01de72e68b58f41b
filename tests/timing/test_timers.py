"""The loop that interleaves timers, on timers whose samples are known."""

import time

import pytest
import torch

from gpt2block.timing.timers import HostTimer, Schedule, interleave

CPU = torch.device("cpu")


class FakeTimer(HostTimer):
    """Logs its turns. A sample is the length of the log."""

    def __init__(self, name, events):
        super().__init__(lambda: events.append(f"measure {name}"), calls=1, device=CPU)
        self._events = events

    def measure(self, read_clock):
        self.run()
        return len(self._events)


def test_every_timer_takes_one_sample_a_round_and_each_round_starts_with_the_next():
    events = []
    timers = [(name, FakeTimer(name, events)) for name in "abc"]
    interleave(timers, Schedule(rounds=4), on_turn=lambda owner: None)
    assert events == [f"measure {name}" for turns in ("abc", "bca", "cab", "abc") for name in turns]
    assert [timer.samples for _, timer in timers] == [[1, 6, 8, 10], [2, 4, 9, 11], [3, 5, 7, 12]]


@pytest.mark.parametrize(
    ("samples", "rounds"),
    [([50_000], 7), ([10_000], 10), ([1000], 25), ([50_000, 51_000], 25), ([0], 25)],
    ids=["very slow", "slow", "fast", "slow and noisy", "empty"],
)
def test_only_slow_timers_stop_early_and_only_when_all_are_precise(samples, rounds):
    steady, varied = HostTimer(None, 1, CPU), HostTimer(None, 1, CPU)
    steady.measure = lambda read_clock: 10
    varied.measure = lambda read_clock: samples[len(varied.samples) % len(samples)]
    interleave([(None, steady), (None, varied)], Schedule(rounds=25, patience=0.1), on_turn=lambda owner: None)
    assert len(steady.samples) == len(varied.samples) == rounds


def test_each_turn_announces_its_owner_and_then_rests(monkeypatch):
    events = []
    monkeypatch.setattr(time, "sleep", lambda seconds: events.append(f"rest {seconds}"))
    timers = [("mine", FakeTimer("a", events)), (None, FakeTimer("b", events))]
    interleave(timers, Schedule(rounds=2, rest=0.5), on_turn=lambda owner: events.append(f"announce {owner}"))
    a, b = ["announce mine", "rest 0.5", "measure a"], ["announce None", "rest 0.5", "measure b"]
    assert events == [*a, *b, *b, *a]


def test_a_sample_is_microseconds_per_call_and_the_clock_is_the_median_of_those_read(monkeypatch):
    now, seconds, clocks = [0.0], iter([3e-3, 1e-3, 2e-3]), iter([1980, None, 1755])
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    timer = HostTimer(lambda: now.append(now[-1] + next(seconds)), calls=4, device=CPU)
    interleave([(None, timer)], Schedule(rounds=3), on_turn=lambda owner: None, read_clock=lambda: next(clocks))
    assert timer.samples == pytest.approx([750, 250, 500])
    assert (timer.time.median_us, timer.sm_clock_mhz) == (pytest.approx(500), 1755)
