"""Tries one contender: each span alone, and the whole block."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import torch

from gpt2block.contract import STAGE_OF, STEPS
from gpt2block.job import Contender, Job
from gpt2block.plan import narrowest, ran_by
from gpt2block.result import Check, Run, SpanResult
from gpt2block.verdict import wider
from gpt2block.verdict.bench import Announce, Bench, Finding, spans_for
from gpt2block.verdict.trials import Trial, Trials

log = logging.getLogger(__name__)

REPEATS = {"cuda": 20, "cpu": 3}  # a race between threads needs many calls to show


class Judge:
    def __init__(self, job: Job, trials: Trials, announce: Announce) -> None:
        """Works out the answers for users' kernels before any is loaded, since one can change PyTorch's settings."""
        self._case, self._trials, self._announce = job.case, trials, announce
        self._wider: list[Trial] = []
        self._extremes: Trial | None = None
        if job.thorough:
            generator = torch.Generator(trials.activations.x.device).manual_seed(job.seed + 1)
            self._wider = wider.on_probe(trials.probes[0], job.case, generator)
            self._extremes = wider.extremes(trials.probes[0], job.case, generator)
        swapped = {key for contender in job.contenders for key in contender.files}
        for trial in (trials.activations, trials.refill, *trials.probes, *self._wider):
            for steps in (STEPS, *((step,) for step in STEPS if STAGE_OF[step] in swapped)):
                trial.expect(steps)

    def verdict(self, contender: Contender) -> Run:
        trials = self._trials
        real, probe = (self._bench(contender, trial) for trial in (trials.activations, trials.probes[0]))
        findings = until_fatal(self._usual_trials(real, probe))
        if self._extremes and not any(finding.fault for finding in findings):
            findings += until_fatal(self._wider_trials(contender, probe, self._extremes))

        ran = narrowest(spans_for(real.block, trials.activations))
        spans = tuple(SpanResult(span.steps, str(span.name), closest(findings, span.steps)) for span in ran)
        check, stages = closest(findings, STEPS), ran_by(ran)
        faults = [finding for finding in findings if finding.fault]
        if not faults:
            return Run(contender.name, "pass", stages=stages, check=check, spans=spans)
        first = min(faults, key=lambda f: (f.steps == STEPS, STEPS.index(f.steps[0]), f.check is not None))
        stage = stage_name(first.steps)
        reason = f"In {stage or 'the block'}, {first.fault}."
        return Run(contender.name, "fail", reason, stage, stages, check, spans, first.diagnosis)

    def _bench(self, contender: Contender, trial: Trial) -> Bench:
        return Bench(contender, trial.source, self._case, self._announce)

    def _usual_trials(self, real: Bench, probe: Bench) -> Iterator[Finding]:
        """Guarded calls come before any that could do harm, and the probe first as its errors show a pattern best."""
        trials = self._trials
        for trial in trials.probes:
            yield from probe.spans(trial)
        yield from real.spans(trials.activations)
        yield from real.spans(trials.refill, only_files=True)
        yield from map(real.whole, (trials.activations, trials.refill))
        yield from map(probe.whole, trials.probes)

    def _wider_trials(self, contender: Contender, probe: Bench, extremes: Trial) -> Iterator[Finding]:
        for bench, trial in (*((probe, trial) for trial in self._wider), (self._bench(contender, extremes), extremes)):
            yield from bench.spans(trial)
            yield bench.whole(trial)
        repeated, varies = self._trials.probes[0], False
        yield probe.whole(repeated)
        first = probe.last_output
        for _ in range(REPEATS[repeated.x.device.type]):
            yield probe.whole(repeated)
            if first is None or probe.last_output is None:
                return
            varies |= not torch.equal(first, probe.last_output)
        if varies:
            log.warning("%s gives different bits from call to call, all within the allowance.", contender.name)


def until_fatal(findings: Iterable[Finding]) -> list[Finding]:
    kept = []
    for finding in findings:
        kept.append(finding)
        if finding.check is None:
            break
    return kept


def stage_name(steps: tuple[str, ...]) -> str | None:
    return None if steps == STEPS else "+".join(dict.fromkeys(STAGE_OF[step] for step in steps))


def closest(findings: Sequence[Finding], steps: tuple[str, ...]) -> Check | None:
    checks = [finding.check for finding in findings if finding.steps == steps and finding.check]
    return max(checks, key=lambda check: check.share, default=None)
