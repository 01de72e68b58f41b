"""The worker's side of a tuning: verify each combination, screen those that pass, and time the best again.

The screen runs in batches. Each is timed interleaved with the best so far, so a combination only ever drops out behind
others that it was timed with. The final takes new samples, since the least of many noisy times is biased low.
"""

import functools
import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.results.run import SCREENED, Run
from gpt2block.results.stats import speed_up
from gpt2block.worker.benchmark import BenchmarkRequest
from gpt2block.worker.messages import Session

if TYPE_CHECKING:
    from gpt2block.verify.trials import Trials

FINALISTS = 4
BATCH = 8  # combinations that are screened at once, beside the best so far


@dataclass(frozen=True)
class Passed:
    """Its verdict stands unless timing finds a fault."""

    run: Run


@dataclass
class TuneRequest(BenchmarkRequest):
    """The job's other variants, which are the default and the baselines, are timed in the final only."""

    combinations: tuple[str, ...] = ()  # the names of those variants

    @property
    def waiting(self) -> dict[str, Run]:
        """The variants that have passed, and have no final run yet."""
        done = self.runs
        passed = (finding.run for finding in self.findings if isinstance(finding, Passed))
        return {run.name: run for run in passed if run.name not in done}

    @property
    def contenders(self) -> dict[str, Run]:
        return {name: run for name, run in self.waiting.items() if name in self.combinations}

    @property
    def tried(self) -> int:
        """How many combinations have a verdict."""
        return len({*self.runs, *self.waiting} & {*self.combinations})

    def serve(self, session: Session) -> None:
        from gpt2block.verify.trials import prepare
        from gpt2block.verify.verifier import Verifier
        from gpt2block.worker.session import outcome

        job = self.job
        session.announce(f"Loading {job.model.name}" if job.model.folder else "Making random weights")
        trials = prepare(job, session.device)
        session.report(trials.input)
        session.announce("Computing the float64 reference")
        try:
            verifier = Verifier(job, trials, session.announce)
        except Unsupported as reason:  # the model has an option that no stage has
            raise UsageError(str(reason)) from reason
        for variant in [variant for variant in self.left if variant.name not in self.waiting]:
            if len(self.contenders) >= FINALISTS + BATCH:
                self._screen(trials, session)
            run = outcome(variant, verifier.verdict, session)
            session.report(Passed(run) if run.verdict == "pass" else run)
        if len(self.contenders) > FINALISTS:
            self._screen(trials, session)
        for run in self._timed(self.waiting, trials, session):
            session.report(run)

    def _screen(self, trials: "Trials", session: Session) -> None:
        runs = self._timed(self.contenders, trials, session)
        for run in runs:
            if run.verdict != "pass":
                session.report(run)
        for run in fastest_first(runs)[FINALISTS:]:
            session.report(replace(run, notices=(*run.notices, SCREENED)))

    def _timed(self, verified: Mapping[str, Run], trials: "Trials", session: Session) -> list[Run]:
        from gpt2block.timing.benchmark import Benchmark

        if not verified:
            return []
        gc.collect()  # the last batch's blocks and graphs
        return list(Benchmark(self.job, trials, session.announce, session.read_clock).run(verified).values())


def fastest_first(runs: Iterable[Run]) -> list[Run]:
    """Those that passed. A run without a CUDA graph is compared with the others' times without one."""

    def slower_by(ours: Run, theirs: Run) -> int:
        gain = speed_up(ours, theirs)
        return (gain.ratio < 1) - (gain.ratio > 1) if gain else 0

    return sorted((run for run in runs if run.verdict == "pass"), key=functools.cmp_to_key(slower_by))
