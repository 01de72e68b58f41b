"""Sets each attempt against the last and the best one before it."""

import statistics
from dataclasses import dataclass, field, replace

from gpt2block.results.attempt import Attempt, Change, Comparison
from gpt2block.results.result import Result
from gpt2block.results.run import Time
from gpt2block.results.stats import between, speed_up, timed_alike


@dataclass
class History:
    series: str
    count: int = 0
    _last: dict[str, Result] = field(default_factory=dict)  # by their conditions
    _best: dict[str, Result] = field(default_factory=dict)

    def add(self, result: Result) -> Result:
        """Gives the result back with its `attempt`."""
        self.count += 1
        key = conditions(result)
        last, best = (compared(result, earlier.get(key)) for earlier in (self._last, self._best))
        result = replace(result, attempt=Attempt(self.series, self.count, last, best))
        if result.candidate.time:
            self._last[key] = result
            if not best or best.block.ratio > 1:
                self._best[key] = result
        return result


def conditions(result: Result) -> str:
    """Two attempts' times can be compared only if these are the same."""
    return repr((result.case, result.model, result.device.name))


def compared(now: Result, earlier: Result | None) -> Comparison | None:
    if not earlier or not earlier.attempt:
        return None
    drift = drift_between(now, earlier)
    alike = timed_alike(now.candidate, earlier.candidate)
    if not (block := change(alike.ours, alike.theirs, drift)):
        return None
    before = {} if alike.how else {span.steps: span.time for span in earlier.candidate.spans}
    spans = {"+".join(span.steps): change(span.time, before.get(span.steps), drift) for span in now.candidate.spans}
    return Comparison(earlier.attempt.number, block, {steps: found for steps, found in spans.items() if found})


def drift_between(now: Result, earlier: Result) -> float:
    """How many times as fast the machine itself has become, going by the baselines that did not change."""
    before = {run.name: run for run in earlier.runs[1:]}
    same = [run for run in now.runs[1:] if run.name in before and not run.files]
    gains = [gain.ratio for run in same if (gain := speed_up(run, before[run.name]))]
    return statistics.geometric_mean(gains) if gains else 1.0


def change(now: Time | None, earlier: Time | None, drift: float) -> Change | None:
    """Attempts are not interleaved with each other, so a change must also stand once the drift is taken out."""
    if not now or not earlier:
        return None
    low, high = earlier.interval_us
    plain = between(now, earlier)
    corrected = between(now, Time(earlier.median_us / drift, (low / drift, high / drift), ()))
    assert plain and corrected
    agree = plain.significant and corrected.significant and (plain.ratio > 1) == (corrected.ratio > 1)
    return Change(earlier.median_us, plain.ratio, agree)
