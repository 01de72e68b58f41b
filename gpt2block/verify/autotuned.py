"""Judges each configuration of a file's `triton.autotune` kernels, since on another day another may win the tuning."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpt2block.core.spec import Span
from gpt2block.verify.runner import Finding, Runner
from gpt2block.verify.trials import Trial

NAMED = 3  # configurations in one sentence


@dataclass
class Configurations:
    """By kernel: what became of each of its configurations."""

    right: dict[str, set[str]] = field(default_factory=dict)
    wrong: dict[str, set[str]] = field(default_factory=dict)
    unfit: dict[str, set[str]] = field(default_factory=dict)

    def judge(self, runner: Runner, trial: Trial) -> Iterator[Finding]:
        for span in runner.parts:
            if span.from_file and "triton" in sys.modules:
                yield from list(self._judge_span(runner, trial, span))  # all are judged, even after an overrun

    def _judge_span(self, runner: Runner, trial: Trial, span: Span) -> Iterator[Finding]:
        """One configuration is forced at a time, while the span's other kernels take their first."""
        from gpt2block.native.triton_autotune import watching

        with watching() as usual:
            finding, _ = runner.span(trial, span)
        yield finding
        for forced in usual.offered:
            with watching(forced) as launches, runner.remarking(forced.remark):
                finding, _ = runner.span(trial, span)
            outcome = self.unfit if launches.unfit else self.wrong if finding.fault else self.right
            outcome.setdefault(forced.kernel, set()).add(forced.settings)
            yield finding

    def blame(self) -> Iterator[str]:
        """A fault that all of a kernel's configurations share is not theirs."""
        for kernel, wrong in self.wrong.items():
            if right := self.right.get(kernel, set()) - wrong:
                count = f"{len(wrong)} of {kernel}'s {len(wrong | right)} autotune configurations"
                yield f"{count} {'is' if len(wrong) == 1 else 'are'} wrong: {listed(wrong)}."

    def notices(self) -> Iterator[str]:
        for kernel, unfit in self.unfit.items():
            if never_ran := unfit - self.right.get(kernel, set()) - self.wrong.get(kernel, set()):
                yield f"Autotune configurations of {kernel} that cannot run here were not judged: {listed(never_ran)}."


def listed(configurations: set[str]) -> str:
    more = f"; and {len(configurations) - NAMED} more" if len(configurations) > NAMED else ""
    return "; ".join(sorted(configurations)[:NAMED]) + more
