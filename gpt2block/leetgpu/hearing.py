"""What the judge's worker is asked to do, and what it reports. Importing this does not import PyTorch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpt2block.job import Job
from gpt2block.leetgpu.challenge import CHECKED_TOKENS, Trial
from gpt2block.result import Time

Language = Literal["cuda", "triton", "torch"]


@dataclass(frozen=True)
class Entry:
    name: str
    language: Language
    file: Path  # what the worker loads: the Python source, or the library built from the CUDA source
    sha256: str  # of the source
    target: str | None = None  # nvcc's -arch


@dataclass(frozen=True)
class Margin:
    """An entry's worst element in one trial, over all the seeds."""

    trial: str
    decides: bool
    share: float | None  # of its allowance; None if there is no number to give
    where: str  # the element, or what went wrong
    crashed: bool = False

    @property
    def passed(self) -> bool:
        return self.share is not None and self.share <= 1

    def severity(self) -> float:
        return float("inf") if self.share is None else self.share


@dataclass(frozen=True)
class Timing:
    time: Time
    plain_call: Time
    sm_clock_mhz: int | None


@dataclass(frozen=True)
class Step:
    """The worker starts something. If it names an entry, that has the time limit and takes the blame for a crash."""

    text: str
    entry: str | None = None
    trial: Trial | None = None


@dataclass(frozen=True)
class Finding:
    entry: str
    margin: Margin
    timing: Timing | None = None


@dataclass
class Hearing:
    """It gathers the findings, so a worker that replaces a crashed one goes on where that stopped."""

    job: Job  # has a contender for each entry
    entries: tuple[Entry, ...]  # the subject first
    trials: tuple[Trial, ...]
    timed: Trial
    seeds: int
    findings: dict[str, dict[str, Finding]] = field(default_factory=dict)  # by entry, then by trial

    def record(self, finding: Finding) -> None:
        self.findings.setdefault(finding.entry, {})[finding.margin.trial] = finding

    def margins(self, entry: Entry) -> Mapping[str, Margin]:
        return {trial: finding.margin for trial, finding in self.findings.get(entry.name, {}).items()}

    def interprets(self, entry: Entry) -> bool:
        return entry.language == "triton" and self.job.card is None

    def seeds_of(self, entry: Entry) -> range:
        """An opponent is checked only as far as its time needs."""
        return range(self.job.seed, self.job.seed + (self.seeds if entry == self.entries[0] else 1))

    def pending(self) -> Iterator[tuple[Entry, Trial]]:
        """The trials that are left. It heeds findings that are recorded on the way."""
        for entry in self.entries:
            for trial in self.trials:
                if trial.name not in self.margins(entry) and self._is_due(entry, trial):
                    yield entry, trial

    def racers(self) -> list[Entry]:
        """Those that have earned a time and have none yet."""
        needed = {trial.name for trial in self.trials if trial.decides or trial.vouches}
        return [
            entry
            for entry in self.entries
            if needed <= {name for name, margin in self.margins(entry).items() if margin.passed}
            and self.timed.name not in self.margins(entry)
            and not self.interprets(entry)
        ]

    def _is_due(self, entry: Entry, trial: Trial) -> bool:
        failures = [margin for margin in self.margins(entry).values() if margin.decides and not margin.passed]
        if trial.decides:
            return not any(margin.crashed for margin in failures)
        too_slow = self.interprets(entry) and trial.tokens > max(CHECKED_TOKENS)
        return not failures and not too_slow and (trial.vouches or entry == self.entries[0])
