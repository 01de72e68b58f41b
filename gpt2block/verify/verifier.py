"""Verifies one variant: each span alone, and the whole block."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from gpt2block.core.family import STEPS, joined, stage_of, stages_of
from gpt2block.core.spec import narrowest, ran_by
from gpt2block.results.job import Announce, Job, Variant
from gpt2block.results.run import Check, Run, SpanResult
from gpt2block.verify.runner import Finding, Runner, spans_for
from gpt2block.verify.trials import Sampler, Trial, Trials, edge_cases, huge_values

log = logging.getLogger(__name__)

REPEATS = {"cuda": 20, "cpu": 3}  # a race between threads needs many calls to show


class Verifier:
    def __init__(self, job: Job, trials: Trials, announce: Announce) -> None:
        """Works out the answers for users' kernels before any is loaded, since one can change PyTorch's settings."""
        self._trials = trials
        self._announce = announce
        self._edge_cases: list[Trial] = []
        self._extremes: Trial | None = None
        if job.thorough:
            generator = torch.Generator(trials.activations.x.device).manual_seed(job.seed + 1)
            sampler = Sampler(job, generator, for_edge_cases=True)
            self._edge_cases = edge_cases(trials.probes[0], sampler)
            self._extremes = huge_values(trials.probes[0], sampler)
        swapped = {key for variant in job.variants for key in variant.files}
        for trial in (trials.activations, trials.refill, *trials.probes, *self._edge_cases):
            for steps in (STEPS, *((step,) for step in STEPS if stage_of(step) in swapped)):
                trial.expect(steps)

    def verdict(self, variant: Variant) -> Run:
        trials = self._trials
        real, probe = (Runner(variant, trial, self._announce) for trial in (trials.activations, trials.probes[0]))
        findings = until_fatal(self._usual_trials(real, probe))
        if self._extremes and not any(finding.fault for finding in findings):
            findings += until_fatal(self._edge_trials(variant, probe, self._extremes))

        ran = narrowest(spans_for(real.block, trials.activations))
        spans = tuple(SpanResult(span.steps, span.name, closest(findings, span.steps)) for span in ran)
        faults = [finding for finding in findings if finding.fault]
        run = Run(variant.name, "pass", stages=ran_by(ran), check=closest(findings, STEPS), spans=spans)
        if not faults:
            return run
        first = min(faults, key=lambda f: (f.steps == STEPS, STEPS.index(f.steps[0]), f.check is not None))
        stage = failed_stage(first.steps)
        reason = f"In {stage or 'the block'}, {first.fault}."
        return replace(run, verdict="fail", reason=reason, failed_stage=stage, diagnosis=first.diagnosis)

    def _usual_trials(self, real: Runner, probe: Runner) -> Iterator[Finding]:
        """Guarded calls come before any that could do harm, and the probe first as its errors show a pattern best."""
        trials = self._trials
        for trial in trials.probes:
            yield from probe.spans(trial)
        yield from real.spans(trials.activations)
        yield from real.spans(trials.refill, only_files=True)
        yield from map(real.whole, (trials.activations, trials.refill))
        yield from map(probe.whole, trials.probes)

    def _edge_trials(self, variant: Variant, probe: Runner, extremes: Trial) -> Iterator[Finding]:
        trials = [(probe, trial) for trial in self._edge_cases]
        for runner, trial in (*trials, (Runner(variant, extremes, self._announce), extremes)):
            yield from runner.spans(trial)
            yield runner.whole(trial)
        repeated = self._trials.probes[0]
        varies = False
        yield probe.whole(repeated)
        first = probe.last_output
        for _ in range(REPEATS[repeated.x.device.type]):
            yield probe.whole(repeated)
            if first is None or probe.last_output is None:
                return
            varies |= not torch.equal(first, probe.last_output)
        if varies:
            log.warning("%s gives different bits from call to call, all within the tolerance.", variant.name)


def until_fatal(findings: Iterable[Finding]) -> list[Finding]:
    kept = []
    for finding in findings:
        kept.append(finding)
        if finding.check is None:
            break
    return kept


def failed_stage(steps: tuple[str, ...]) -> str | None:
    return None if steps == STEPS else joined(stages_of(steps))


def closest(findings: Sequence[Finding], steps: tuple[str, ...]) -> Check | None:
    checks = [finding.check for finding in findings if finding.steps == steps and finding.check]
    return max(checks, key=lambda check: check.share, default=None)
