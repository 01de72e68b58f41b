"""Times the variants that passed, and checks what the timed calls wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpt2block.core.block import Block
from gpt2block.core.family import STEPS, HFBlock
from gpt2block.core.span import SpanFn, narrowest
from gpt2block.models.blocks import duplicate
from gpt2block.models.from_hf import build_block, options_of
from gpt2block.results import roofline
from gpt2block.results.job import Announce, Job, Variant
from gpt2block.results.run import Method, Rates, Run
from gpt2block.timing.calls import CallBatch, block_call, copies, method_of, repeats
from gpt2block.timing.timers import (
    BLOCKS,
    ON_CPU,
    PLAIN_CALLS,
    SPANS,
    GraphTimer,
    HostTimer,
    ReadClock,
    Schedule,
    interleave,
)
from gpt2block.verify.runner import Finding, inspect, spans_for
from gpt2block.verify.trials import Trial, Trials
from gpt2block.verify.verifier import failed_stage


@dataclass(frozen=True)
class Measurement:
    variant: Variant
    steps: tuple[str, ...]
    calls: CallBatch
    timer: HostTimer


class Benchmark:
    def __init__(self, job: Job, trials: Trials, announce: Announce, read_clock: ReadClock) -> None:
        self._job, self._trials = job, trials
        self._announce, self._read_clock = announce, read_clock
        self._sources: list[HFBlock] = []

    def run(self, verified: Mapping[str, Run]) -> dict[str, Run]:
        """The verified runs with their times, or with the fault that timing exposed."""
        variants = [variant for variant in self._job.variants if variant.name in verified]
        needs = {name: max(copies(self._job, span.steps) for span in run.spans) for name, run in verified.items()}
        self._announce("Copying the weights", None)
        self._sources = [duplicate(self._trials.activations.source) for _ in range(max(needs.values()))]
        blocks = {}
        for variant in variants:
            self._announce(f"Preparing to time {variant.name}", variant.name)
            options = options_of(variant, self._job.case)
            blocks[variant.name] = [build_block(source, options) for source in self._sources[: needs[variant.name]]]
        runs = self._time_blocks(variants, blocks, verified)
        for variant in variants:
            if runs[variant.name].verdict == "pass":
                runs[variant.name] = self._time_spans(variant, blocks[variant.name], runs[variant.name])
        return runs

    def _time_blocks(
        self, variants: Sequence[Variant], blocks: Mapping[str, list[Block]], verified: Mapping[str, Run]
    ) -> dict[str, Run]:
        def prepare(variant: Variant, method: Method) -> Measurement:
            calls = [block_call(block, self._job.case) for block in blocks[variant.name]]
            return self._prepare(variant, STEPS, calls, method)

        main = plain = [prepare(variant, method_of(self._job, variant)) for variant in variants]
        self._measure(main, BLOCKS, "Timing the block")
        if self._job.device:
            plain = [prepare(variant, "stream") for variant in variants]
            self._measure(plain, PLAIN_CALLS, "Timing plain calls")

        runs = {}
        for block, plain_call in zip(main, plain, strict=True):
            run = verified[block.variant.name]
            faulty = self._audit(run, block) or (None if plain_call is block else self._audit(run, plain_call))
            runs[run.name] = faulty or replace(
                run,
                timing=method_of(self._job, block.variant),
                time=block.timer.time,
                plain_call=plain_call.timer.time,
                rates=self._rates(block),
                sm_clock_mhz=block.timer.sm_clock_mhz,
            )
        return runs

    def _time_spans(self, variant: Variant, blocks: Sequence[Block], run: Run) -> Run:
        if len(run.spans) == 1:
            return replace(run, spans=(replace(run.spans[0], time=run.time, rates=run.rates),))
        if self._job.case.repack:  # the audit left them with other weights
            for block in blocks:
                block.refresh()
        measurements = [
            self._prepare(variant, alike[0].steps, [span.run for span in alike], method_of(self._job, variant))
            for alike in zip(*(narrowest(spans_for(block, self._trials.activations)) for block in blocks), strict=True)
        ]
        self._measure(measurements, SPANS, "Timing the stages")
        spans = []
        for span, measured in zip(run.spans, measurements, strict=True):
            if faulty := self._audit(run, measured):
                return faulty
            spans.append(replace(span, time=measured.timer.time, rates=self._rates(measured)))
        return replace(run, spans=tuple(spans))

    def _prepare(
        self, variant: Variant, steps: tuple[str, ...], functions: list[SpanFn], method: Method
    ) -> Measurement:
        self._announce(f"Preparing to time {variant.name}", variant.name)
        job, trial = self._job, self._trials.activations
        given = trial.expect(steps)
        calls = CallBatch(
            functions[: copies(job, steps)], steps, trial, given.value, given.residual, repeats(job, steps)
        )
        timer = calls.timer(method)
        calls.reset(trial)
        timer.wait()
        return Measurement(variant, steps, calls, timer)

    def _measure(self, measurements: list[Measurement], schedule: Schedule, doing: str) -> None:
        timers = [(measurement.variant.name, measurement.timer) for measurement in measurements]
        schedule = schedule if self._job.device else ON_CPU
        interleave(timers, schedule, lambda name: self._announce(doing, name), self._read_clock)

    def _audit(self, run: Run, measured: Measurement) -> Run | None:
        """The run without its times, if the timed calls wrote a wrong result or were faster than the card can be."""
        self._announce("Checking what the timed calls wrote", run.name)
        steps, stage = measured.steps, failed_stage(measured.steps)
        untimed = Run(run.name, "fail", failed_stage=stage, stages=run.stages, check=run.check, spans=run.spans)

        found = first_fault(measured, self._trials.activations)
        if not found and steps == STEPS:
            found = rerun(measured, self._trials.refill)
        if found:
            reason = f"In the timed calls of {stage or 'the block'}, {found.fault}."
            if isinstance(measured.timer, GraphTimer):
                reason += " A CUDA graph replays only what was launched on the current stream."
            return replace(untimed, reason=reason, diagnosis=found.diagnosis)

        if steps == STEPS and self._job.case.repack:
            probe = self._trials.probes[0]
            self._overwrite_weights(probe.source)
            found = rerun(measured, probe)
            self._overwrite_weights(self._trials.activations.source)
            if found:
                reason = f"With new weights at the same address, {found.fault}. Keep nothing of them between calls."
                return replace(untimed, reason=reason, diagnosis=found.diagnosis)

        peak, median = self._job.peak, measured.timer.time.median_us
        if peak and median < (floor := roofline.work(steps, self._job.case, self._job.model).floor_us(peak)):
            reason = (
                f"{stage or 'The block'} was timed at {median:.1f} µs, and this card needs {floor:.1f} µs at least."
            )
            return replace(untimed, verdict="error", reason=f"{reason} Some of its work escaped the timing.")
        return None

    def _overwrite_weights(self, new: HFBlock) -> None:
        for source in self._sources:
            for parameter, values in zip(source.parameters(), new.parameters(), strict=True):
                parameter.copy_(values)

    def _rates(self, measured: Measurement) -> Rates:
        work = roofline.work(measured.steps, self._job.case, self._job.model)
        return work.rates(measured.timer.time.median_us, self._job.peak)


def first_fault(measured: Measurement, trial: Trial) -> Finding | None:
    calls = measured.calls
    pairs = zip(calls.outputs, (calls.caches[0], calls.caches[-1]), strict=False)
    findings = (inspect(output, trial, measured.steps, cache) for output, cache in pairs)
    return next((finding for finding in findings if finding.fault), None)


def rerun(measured: Measurement, trial: Trial) -> Finding | None:
    measured.calls.value.copy_(trial.x.flatten(0, 1))
    measured.calls.reset(trial)
    measured.timer.run()
    measured.timer.wait()
    return first_fault(measured, trial)
