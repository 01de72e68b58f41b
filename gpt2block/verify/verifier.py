"""Verifies one variant: each span alone, and the whole block."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from gpt2block.core.family import STEPS, joined, stage_of, stages_of
from gpt2block.core.precision import FP32, TF32
from gpt2block.core.spec import ran_by
from gpt2block.results.job import Job, Variant
from gpt2block.results.run import Check, Run, SpanResult
from gpt2block.verify import large_values
from gpt2block.verify.autotuned import Configurations
from gpt2block.verify.repeats import Variation
from gpt2block.verify.runner import Announce, Finding, Runner
from gpt2block.verify.trials import Sampler, Trial, Trials, edge_shapes, edge_values, huge_values, listed

GPU_CALLS = 32  # on one input: a race between threads needs many to show
CPU_CALLS, THOROUGH_CPU_CALLS = 2, 4
LARGE_VALUES = (
    f"Its scores reach ±{large_values.HIGHEST} and real GPT-2's 103, so a softmax must subtract each row's maximum, "
    "and neither its input nor the MLP activation's may be clamped."
)
OWN_INT4 = (
    "Under weights=int4 your function gets the 16-bit weights, and must quantise them as "
    "torch.ops.gpt2block.int4_quantise does."
)
LIKE_TF32 = (
    "TF32 gives errors of this size, and it is what Triton's tl.dot makes of fp32 by default. "
    'Pass input_precision="ieee" to it, or add matmul=tf32 to be judged and compared at that precision.'
)


@dataclass(frozen=True)
class Battery:
    """All the trials of a job. Only `task=verify` has the last three."""

    usual: Trials
    large: Sequence[Trial]  # at the case's own shape, and at an odd length if its rows have a single key
    shapes: Sequence[Trial]
    values: Sequence[Trial]
    huge: Trial | None

    @classmethod
    def of(cls, job: Job, trials: Trials) -> Self:
        probe = trials.probes[0]
        sampler = Sampler(job, torch.Generator(probe.x.device).manual_seed(job.seed + 1), for_edge_cases=True)
        shapes = edge_shapes(probe, sampler) if job.thorough else []
        values = edge_values(probe, sampler) if job.thorough else []
        huge = huge_values(probe, sampler) if job.thorough else None
        single_key = job.case.positions - job.case.padded_positions == job.case.batch
        large = [large_values.large_values(like, sampler) for like in (trials.probes if single_key else [probe])]
        return cls(trials, large, shapes=shapes, values=values, huge=huge)

    @property
    def by_span(self) -> tuple[Trial, ...]:
        """Those in which each span is held to its own answer."""
        return self.usual.activations, self.usual.refill, *self.usual.probes, *self.shapes, *self.values

    @property
    def trials(self) -> tuple[Trial, ...]:
        return *self.by_span, *self.large, *([self.huge] if self.huge else [])


class Verifier:
    def __init__(self, job: Job, trials: Trials, announce: Announce, battery: Battery | None = None) -> None:
        """Works out the answers for users' kernels before any is loaded, so that none can sway them."""
        self._job = job
        self._announce = announce
        self.battery = battery or Battery.of(job, trials)
        swapped = {key for variant in job.variants for key in variant.files}
        pieces = (*((step,) for step in STEPS), *itertools.pairwise(STEPS))
        spans = [steps for steps in pieces if "+".join(map(stage_of, steps)) in swapped]
        for trial in self.battery.by_span:
            for steps in (STEPS, *spans):
                trial.expect(steps)
        for trial in self.battery.large:
            trial.expect(STEPS)
        self._format_error = trials.activations.format_error

    def verdict(self, variant: Variant) -> Run:
        run = Examination(variant, self._job, self.battery, self._announce).verdict()
        return run if variant.unquantised or variant.dense else replace(run, format_error=self._format_error)


class Examination:
    """One variant's trials, in rounds. The first round with a fault is the last, and so tells the fault's kind."""

    def __init__(self, variant: Variant, job: Job, battery: Battery, announce: Announce) -> None:
        self._variant = variant
        self._job = job
        self._battery = battery
        self._runner = functools.partial(Runner, variant, announce=announce)
        self._real = self._runner(battery.usual.activations)
        self._probe = self._runner(battery.usual.probes[0])
        self._configurations = Configurations()
        self._notices: list[str] = []

    def verdict(self) -> Run:
        findings: list[Finding] = []
        advice = None
        for calls, advice_if_wrong in self._rounds():
            findings += until_fatal(calls)
            if any(finding.fault for finding in findings):
                advice = advice_if_wrong
                break

        ran = self._real.parts
        spans = tuple(SpanResult(span.steps, span.name, closest(findings, span.steps)) for span in ran)
        run = Run(self._variant.name, "pass", stages=ran_by(ran), check=closest(findings, STEPS), spans=spans)
        notices = (*self._notices, *self._configurations.notices())
        faults = [finding for finding in findings if finding.fault]
        if not faults:
            only = f"Verified only at {self._shape} (trials=shape). It may be wrong at any other."
            return replace(run, notices=(*notices, only) if self._job.trials == "shape" else notices)
        first = min(faults, key=lambda f: (f.steps == STEPS, STEPS.index(f.steps[0]), f.check is not None))
        stage = failed_stage(first.steps)
        blame = list(self._configurations.blame())
        advice = advice or (LIKE_TF32 if not blame and self._is_like_tf32(first, faults) else None)
        from_file = any(span.from_file and span.steps == first.steps for span in ran)
        if from_file and self._job.case.precision.of(first.steps).is_int4:
            advice = advice or OWN_INT4
        reason = " ".join(filter(None, [f"In {stage or 'the block'}, {first.fault}.", *blame, advice]))
        return replace(
            run, verdict="fail", reason=reason, notices=notices, failed_stage=stage, diagnosis=first.diagnosis
        )

    def _rounds(self) -> Iterator[tuple[Iterable[Finding], str | None]]:
        """Each with the advice for a wrong result in it. The case's own shape comes first."""
        battery = self._battery
        yield self._own_shape(), None
        yield self._large_values(battery.large[0]), LARGE_VALUES
        for trial in (*battery.usual.probes[1:], *battery.shapes):
            yield self._other_shape(trial), self._shape_advice(trial)
        for trial in battery.large[1:]:
            yield self._large_values(trial), LARGE_VALUES
        for trial in battery.values:
            yield spans_and_whole(self._probe, trial), None
        if battery.huge:
            yield spans_and_whole(self._runner(battery.huge), battery.huge), None

    def _own_shape(self) -> Iterator[Finding]:
        """Guarded calls come before any that could do harm, and the probe first as its errors show a pattern best."""
        trials, real = self._battery.usual, self._real
        probe = trials.probes[0]
        if self._job.thorough:
            yield from self._configurations.judge(self._probe, probe)
        yield from self._probe.spans(probe)
        yield from real.spans(trials.activations)
        yield from real.spans(trials.refill, only_files=True)
        yield from map(real.whole, (trials.activations, trials.refill))
        yield from self._repeats(probe)

    def _repeats(self, trial: Trial) -> Iterator[Finding]:
        """If the block's bits vary, its spans are repeated too, to find the first whose own do."""
        count = GPU_CALLS if trial.x.is_cuda else THOROUGH_CPU_CALLS if self._job.thorough else CPU_CALLS
        whole = Variation(trial.padded)
        yield from whole.watch(functools.partial(self._probe.whole_with_output, trial), count)
        if not whole.differing:
            return
        self._notices.append(whole.notice("the block's output"))
        for span in self._probe.parts:
            if span.steps != STEPS:
                part = Variation(trial.padded)
                yield from part.watch(functools.partial(self._probe.span, trial, span, guard=False), count)
                if part.differing:
                    self._notices[-1] = part.notice(f"the output of {failed_stage(span.steps)}")
                    return

    def _large_values(self, trial: Trial) -> Iterator[Finding]:
        """Its faults are gross, so the spans are needed only to find the one at fault."""
        runner = self._runner(trial)
        yield (finding := runner.whole(trial))
        if finding.fault:
            yield from runner.spans(trial)

    def _other_shape(self, trial: Trial) -> Iterator[Finding]:
        with self._probe.remarking(self._shape_advice(trial)):
            if self._job.thorough and trial in self._battery.usual.probes:
                yield from self._configurations.judge(self._probe, trial)
            yield from spans_and_whole(self._probe, trial)

    @property
    def _shape(self) -> str:
        case = self._job.case
        return shape_keys(case.batch, case.seq, case.context) + (f" padding={case.padding:g}" if case.padding else "")

    def _shape_advice(self, trial: Trial) -> str:
        batch, seq, _ = trial.x.shape
        other = shape_keys(batch, seq, max(trial.cached.past) if trial.cached else 0)
        if trial.starts:
            other += f" with start={listed(trial.starts)}"
        then = "verifies it there only" if self._job.thorough else "verifies it there only, and gives it a time"
        return f"That was at {other}, which is tried too. It is right at {self._shape}: trials=shape {then}."

    def _is_like_tf32(self, first: Finding, faults: Sequence[Finding]) -> bool:
        """Whether a span with a GEMM is held to fp32, and would be within TF32's tolerance."""
        if self._job.case.precision.operand != FP32 or set(stages_of(first.steps)) == {"layernorm"}:
            return False
        return all(fault.check and 1 < fault.check.share <= TF32.rounding / FP32.rounding for fault in faults)


def spans_and_whole(runner: Runner, trial: Trial) -> Iterator[Finding]:
    yield from runner.spans(trial)
    yield runner.whole(trial)


def shape_keys(batch: int, seq: int, context: int) -> str:
    return f"batch={batch} seq={seq}" + (f" context={context}" if context else "")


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
