"""The results that are attempts of one series, on one case and device."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block.report.format import faster_or_slower
from gpt2block.report.load import LabelledResult
from gpt2block.results.attempt import Change
from gpt2block.results.history import conditions

FEWEST = 2


@dataclass(frozen=True)
class Series:
    name: str
    attempts: dict[int, LabelledResult]  # by number, in order

    @property
    def conditions(self) -> str:
        return next(iter(self.attempts.values())).conditions

    @property
    def times(self) -> dict[int, float]:
        return {number: us for number, result in self.attempts.items() if (us := result.candidate.median_us)}

    @property
    def best(self) -> int | None:
        times = self.times
        return min(times, key=times.__getitem__, default=None)

    @property
    def summary(self) -> str:
        opening = f"{self.name} has {len(self.attempts)} attempts at {self.conditions}."
        return f"{opening} The fastest is {self.attempts[self.best].label}." if self.best else opening


def series_in(results: Sequence[LabelledResult]) -> list[Series]:
    groups: dict[tuple[str, str, int], dict[int, LabelledResult]] = {}
    for result in results:
        if attempt := result.attempt:
            key = attempt.series, conditions(result), 0
            while attempt.number in groups.get(key, {}):  # of another folder with the same name
                key = key[0], key[1], key[2] + 1
            groups.setdefault(key, {})[attempt.number] = result
    found = (Series(name, dict(sorted(members.items()))) for (name, *_), members in groups.items())
    return [series for series in found if len(series.attempts) >= FEWEST]


def to_compare(results: Sequence[LabelledResult]) -> list[LabelledResult]:
    """A series is represented by its fastest attempt, unless just two results were named."""
    if len(results) <= FEWEST:
        return list(results)
    others = {
        result.label
        for series in series_in(results)
        for number, result in series.attempts.items()
        if number != (series.best or max(series.attempts))
    }
    return [result for result in results if result.label not in others]


def since(change: Change) -> str:
    return faster_or_slower(change.ratio) if change.significant else f"{1 / change.ratio - 1:+.1%}, within noise"
