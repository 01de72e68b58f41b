"""Times the variants that passed, and checks what the timed calls wrote."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpt2block.core.block import Block
from gpt2block.core.family import STEPS, HFBlock
from gpt2block.core.spec import SpanFn, narrowest
from gpt2block.models.blocks import duplicate
from gpt2block.models.from_hf import build_block
from gpt2block.results import roofline
from gpt2block.results.job import Announce, Job, Variant
from gpt2block.results.run import Method, Run
from gpt2block.timing import timers
from gpt2block.timing.calls import CallBatch, block_call, copies, method_of, repeats
from gpt2block.verify.runner import Finding, inspect, spans_for
from gpt2block.verify.trials import Trial, Trials
from gpt2block.verify.verifier import failed_stage


@dataclass(frozen=True)
class Measurement:
    name: str  # of the variant
    steps: tuple[str, ...]
    work: roofline.Work
    calls: CallBatch
    timer: timers.HostTimer

    def first_fault(self, trial: Trial) -> Finding | None:
        pairs = zip(self.calls.outputs, (self.calls.caches[0], self.calls.caches[-1]), strict=False)
        findings = (inspect(output, trial, self.steps, cache) for output, cache in pairs)
        return next((finding for finding in findings if finding.fault), None)

    def fault_in_rerun(self, trial: Trial) -> Finding | None:
        self.calls.value.copy_(trial.x.flatten(0, 1))
        self.calls.reset(trial)
        self.timer.run()
        self.timer.wait()
        return self.first_fault(trial)


@dataclass
class Benchmark:
    job: Job
    trials: Trials
    announce: Announce
    read_clock: timers.ReadClock
    _sources: list[HFBlock] = field(default_factory=list, init=False)  # copies of the weights, shared by all variants

    def run(self, verified: Mapping[str, Run]) -> dict[str, Run]:
        """The verified runs with their times, or with the fault that timing exposed."""
        job, case = self.job, self.job.case
        variants = [variant for variant in job.variants if variant.name in verified]
        needs = {name: max(copies(job, span.steps) for span in run.spans) for name, run in verified.items()}
        self.announce("Copying the weights", None)
        self._sources = [duplicate(self.trials.activations.source) for _ in range(max(needs.values()))]
        blocks = {}
        for variant in variants:
            self.announce(f"Preparing to time {variant.name}", variant.name)
            sources = self._sources[: needs[variant.name]]
            blocks[variant.name] = [build_block(source, variant, case.matmul, causal=case.causal) for source in sources]
        runs = self._time_blocks(variants, blocks, verified)
        for variant in variants:
            if runs[variant.name].verdict == "pass":
                runs[variant.name] = self._time_spans(runs[variant.name], blocks[variant.name], method_of(job, variant))
        return runs

    def _time_blocks(
        self, variants: list[Variant], blocks: Mapping[str, list[Block]], verified: Mapping[str, Run]
    ) -> dict[str, Run]:
        def prepare(name: str, method: Method) -> Measurement:
            return self._prepare(name, STEPS, [block_call(block, self.job.case) for block in blocks[name]], method)

        main = plain = [prepare(variant.name, method_of(self.job, variant)) for variant in variants]
        self._measure(main, timers.BLOCKS, "Timing the block")
        if self.job.device:
            plain = [prepare(variant.name, "stream") for variant in variants]
            self._measure(plain, timers.PLAIN_CALLS, "Timing plain calls")

        runs = {}
        for variant, block, plain_call in zip(variants, main, plain, strict=True):
            run = verified[variant.name]
            faulty = self._audit(run, block) or (None if plain_call is block else self._audit(run, plain_call))
            runs[run.name] = faulty or replace(
                run,
                timing=method_of(self.job, variant),
                time=block.timer.time,
                plain_call=plain_call.timer.time,
                rates=block.work.rates(block.timer.time.median_us, self.job.peak),
                sm_clock_mhz=block.timer.sm_clock_mhz,
            )
        return runs

    def _time_spans(self, run: Run, blocks: list[Block], method: Method) -> Run:
        if len(run.spans) == 1:
            return replace(run, spans=(replace(run.spans[0], time=run.time, rates=run.rates),))
        if self.job.case.repack:  # the audit left them with other weights
            for block in blocks:
                block.refresh()
        by_span = zip(*(narrowest(spans_for(block, self.trials.activations)) for block in blocks), strict=True)
        measurements = [self._prepare(run.name, same[0].steps, [span.run for span in same], method) for same in by_span]
        self._measure(measurements, timers.SPANS, "Timing the stages")
        spans = []
        for span, measured in zip(run.spans, measurements, strict=True):
            if faulty := self._audit(run, measured):
                return faulty
            time = measured.timer.time
            spans.append(replace(span, time=time, rates=measured.work.rates(time.median_us, self.job.peak)))
        return replace(run, spans=tuple(spans))

    def _prepare(self, name: str, steps: tuple[str, ...], functions: list[SpanFn], method: Method) -> Measurement:
        self.announce(f"Preparing to time {name}", name)
        trial = self.trials.activations
        given = trial.expect(steps)
        functions = functions[: copies(self.job, steps)]
        calls = CallBatch(functions, steps, trial, given.value, given.residual, repeats(self.job, steps))
        timer = calls.timer(method)
        calls.reset(trial)
        timer.wait()
        return Measurement(name, steps, roofline.work(steps, self.job.case, self.job.model), calls, timer)

    def _measure(self, measurements: list[Measurement], schedule: timers.Schedule, doing: str) -> None:
        owned = [(measurement.name, measurement.timer) for measurement in measurements]
        schedule = schedule if self.job.device else timers.ON_CPU
        timers.interleave(owned, schedule, lambda name: self.announce(doing, name), self.read_clock)

    def _audit(self, run: Run, measured: Measurement) -> Run | None:
        """The run without its times, if the timed calls wrote a wrong result or were faster than the card can be."""
        self.announce("Checking what the timed calls wrote", run.name)
        stage = failed_stage(measured.steps)
        untimed = Run(run.name, "fail", failed_stage=stage, stages=run.stages, check=run.check, spans=run.spans)

        found = measured.first_fault(self.trials.activations)
        if not found and measured.steps == STEPS:
            found = measured.fault_in_rerun(self.trials.refill)
        if found:
            reason = f"In the timed calls of {stage or 'the block'}, {found.fault}."
            if isinstance(measured.timer, timers.GraphTimer):
                reason += " A CUDA graph replays only what was launched on the current stream."
            return replace(untimed, reason=reason, diagnosis=found.diagnosis)

        if measured.steps == STEPS and self.job.case.repack:
            probe = self.trials.probes[0]
            self._overwrite_weights(probe.source)
            found = measured.fault_in_rerun(probe)
            self._overwrite_weights(self.trials.activations.source)
            if found:
                reason = f"With new weights at the same address, {found.fault}. Keep nothing of them between calls."
                return replace(untimed, reason=reason, diagnosis=found.diagnosis)

        median = measured.timer.time.median_us
        if self.job.peak and median < (floor := measured.work.floor_us(self.job.peak)):
            times = f"was timed at {median:.1f} µs, and this card needs {floor:.1f} µs at least"
            reason = f"{stage or 'The block'} {times}. Some of its work escaped the timing."
            return replace(untimed, verdict="error", reason=reason)
        return None

    def _overwrite_weights(self, new: HFBlock) -> None:
        for source in self._sources:
            source.load_state_dict(new.state_dict())  # in place
