"""Times the variants that passed, and withholds each time that the audit does not bear out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from gpt2block.core.block import Block
from gpt2block.core.family import STEPS, HFBlock
from gpt2block.core.spec import SpanFn, narrowest
from gpt2block.models.blocks import duplicate
from gpt2block.models.from_hf import build_block
from gpt2block.results import roofline
from gpt2block.results.copies import LAYERS
from gpt2block.results.job import Announce, Job
from gpt2block.results.run import Run
from gpt2block.timing import audit, timers
from gpt2block.timing.calls import CallBatch, block_call, copies, method_of, needs_flush, repeats
from gpt2block.timing.timers import GraphTimer, HostTimer, StreamTimer
from gpt2block.verify.quantised import source_for
from gpt2block.verify.trials import Trials
from gpt2block.verify.verifier import failed_stage

AUDITING = "Checking what the timed calls wrote"
UNCAPTURABLE = "No CUDA graph can capture it. For a time in one, do not synchronise, copy to the host or cudaMalloc."
OTHER_STREAM = (
    "It launches outside the current stream, so a CUDA graph misses its work. For a time in a graph, pass call.stream "
    "as the fourth argument of <<<…>>> in a .cu file, or at::cuda::getCurrentCUDAStream() in an extension."
)


@dataclass(frozen=True)
class Measurement:
    name: str  # of the variant
    work: roofline.Work
    batch: CallBatch
    timer: HostTimer


@dataclass
class Copies:
    """What a later benchmark on the same trials can use again. A variant's blocks are kept only if it has an entry."""

    sources: list[HFBlock] = field(default_factory=list)  # of the weights, shared by all variants
    blocks: dict[str, list[Block]] = field(default_factory=dict)  # by the variant's `repr`, one on each source


@dataclass
class Benchmark:
    job: Job
    trials: Trials
    announce: Announce
    read_clock: timers.ReadClock
    kept: Copies = field(default_factory=Copies)
    _blocks: dict[str, list[Block]] = field(default_factory=dict, init=False)  # by variant, one on each copy

    def run(self, verified: Mapping[str, Run]) -> dict[str, Run]:
        """The verified runs with their times, or with the fault that timing exposed."""
        job, case = self.job, self.job.case
        needs = {name: max(copies(job, span.steps) for span in run.spans) for name, run in verified.items()}
        self.announce("Copying the weights", None)
        sources = self.kept.sources
        sources += [duplicate(self.trials.activations.source) for _ in range(max(needs.values()) - len(sources))]
        runs = {}
        for variant in (variant for variant in job.variants if variant.name in verified):
            name = variant.name
            self.announce(f"Preparing to time {name}", name)
            blocks = self._blocks[name] = self.kept.blocks.get(repr(variant), [])
            for source in sources[len(blocks) : needs[name]]:
                own = source_for(variant, case.precision, source)
                blocks.append(build_block(own, variant, case.matmul, **case.settings))
            run = replace(verified[name], timing=method_of(job, variant))
            runs[name] = run if variant.capturable else replace(run, notices=(*run.notices, UNCAPTURABLE))
        runs |= self._time_graphs([run for run in runs.values() if run.timing == "graph"])
        runs |= self._time_plain_calls([run for run in runs.values() if run.verdict == "pass"])
        return {name: self._time_spans(run) if run.verdict == "pass" else run for name, run in runs.items()}

    def _time_graphs(self, runs: Sequence[Run]) -> dict[str, Run]:
        """A variant whose graph is wrong because it ignores the current stream goes on without a graph."""
        measurements = [self._prepare(run.name, STEPS, self._block_calls(run.name), GraphTimer) for run in runs]
        self._measure(measurements, timers.BLOCKS, "Timing the block")
        timed = {}
        for run, measured in zip(runs, measurements, strict=True):
            timed[run.name] = self._audit(run, measured) or self._with_time(run, measured)
            if timed[run.name].verdict == "fail" and self._ignores_stream(run.name):
                timed[run.name] = replace(run, timing="stream", notices=(*run.notices, OTHER_STREAM))
        return timed

    def _time_plain_calls(self, runs: Sequence[Run]) -> dict[str, Run]:
        """By the wall clock. If any variant has no graph, all get their device time too, to be compared by."""
        holds = any(run.timing == "stream" for run in runs)
        measurements = []
        for run in runs:
            in_order = holds and (run.timing == "graph" or self._keeps_order(run.name))
            kind = StreamTimer if in_order else HostTimer
            measurements.append(self._prepare(run.name, STEPS, self._block_calls(run.name), kind))
        if all(run.time for run in runs):
            self._measure(measurements, timers.PLAIN_CALLS, "Timing plain calls")
        else:
            self._measure(measurements, timers.BLOCKS, "Timing the block")
        timed = {}
        for run, measured in zip(runs, measurements, strict=True):
            timer = measured.timer
            timed[run.name] = self._audit(run, measured) or replace(
                run if run.time else self._with_time(run, measured),
                plain_call=timer.wall_time,
                no_graph=timer.time if isinstance(timer, StreamTimer) else None,
            )
        return timed

    def _time_spans(self, run: Run) -> Run:
        if len(run.spans) == 1:
            return replace(run, spans=(replace(run.spans[0], time=run.time, rates=run.rates),))
        blocks = self._blocks[run.name]
        if self.job.case.repack:  # the audit left them with other weights
            for block in blocks:
                block.refresh()
        kind = GraphTimer if run.timing == "graph" else StreamTimer if run.no_graph else HostTimer
        by_span = zip(*(narrowest(block.plan.spans) for block in blocks), strict=True)
        measurements = [self._prepare(run.name, same[0].steps, [span.run for span in same], kind) for same in by_span]
        self._measure(measurements, timers.SPANS, "Timing the stages")
        spans = []
        for span, measured in zip(run.spans, measurements, strict=True):
            if faulty := self._audit(run, measured):
                return faulty
            time = measured.timer.time
            spans.append(replace(span, time=time, rates=measured.work.rates(time.median_us, self.job.peak)))
        return replace(run, spans=tuple(spans))

    def _block_calls(self, name: str) -> list[SpanFn]:
        return [block_call(block, self.job.case) for block in self._blocks[name]]

    def _one_call(self, name: str) -> Measurement:
        return self._prepare(name, STEPS, self._block_calls(name)[:1], HostTimer)

    def _keeps_order(self, name: str) -> bool:
        return audit.keeps_stream_order(self._one_call(name).batch, self.trials.activations)

    def _ignores_stream(self, name: str) -> bool:
        """Whether a plain call is right on the default stream, and out of order on another."""
        plain, trial = self._one_call(name), self.trials.activations
        if audit.fault_in_rerun(plain.batch, plain.timer, trial, 0):
            return False
        with torch.cuda.stream(torch.cuda.Stream()):
            return not audit.keeps_stream_order(plain.batch, trial)

    def _prepare(
        self, name: str, steps: tuple[str, ...], functions: list[SpanFn], kind: type[HostTimer]
    ) -> Measurement:
        self.announce(f"Preparing to time {name}", name)
        job, trial = self.job, self.trials.activations
        if kind is GraphTimer:
            count, passes = copies(job, steps), repeats(job, steps)
        else:  # the driver queues only about a thousand launches behind a held stream
            count, passes = min(copies(job, steps), LAYERS), 1
        form = job.case.cache_of(next(variant for variant in job.variants if variant.name == name))
        batch = CallBatch(functions[:count], steps, trial, passes, needs_flush(job, steps, count), form)
        timer = batch.timer(kind)
        batch.reset(trial)
        timer.wait()
        return Measurement(name, roofline.work(steps, job.case, job.model), batch, timer)

    def _measure(self, measurements: list[Measurement], schedule: timers.Schedule, doing: str) -> None:
        if measurements:
            owned = [(measurement.name, measurement.timer) for measurement in measurements]
            schedule = schedule if self.job.device else timers.ON_CPU
            timers.interleave(owned, schedule, lambda name: self.announce(doing, name), self.read_clock)

    def _with_time(self, run: Run, measured: Measurement) -> Run:
        time = measured.timer.time
        rates = measured.work.rates(time.median_us, self.job.peak)
        return replace(run, time=time, rates=rates, sm_clock_mhz=measured.timer.sm_clock_mhz)

    def _audit(self, run: Run, measured: Measurement) -> Run | None:
        """The run without its times, if the timed calls wrote a wrong result or were faster than the device can be."""
        batch, timer, trials = measured.batch, measured.timer, self.trials
        stage = failed_stage(batch.steps)
        failed = replace(run.untimed(), verdict="fail", failed_stage=stage)
        last = len(batch.calls) - 1

        self.announce(AUDITING, None)  # the reference's time does not count towards the variant's limit
        found = audit.fault_in_last_run(batch, trials.activations)
        self.announce(AUDITING, run.name)
        found = found or audit.fault_in_rerun(batch, timer, trials.activations, last)
        if not found and batch.steps == STEPS:
            found = audit.fault_in_rerun(batch, timer, trials.refill, 0)
        if found:
            reason = f"In the timed calls of {stage or 'the block'}, {found.fault}."
            if isinstance(timer, GraphTimer):
                reason += " A CUDA graph replays only what was launched on the current stream, with the same arguments."
            return replace(failed, reason=reason, diagnosis=found.diagnosis)

        if batch.steps == STEPS and self.job.case.repack:
            probe = trials.probes[0]
            self._overwrite_weights(probe.source)
            found = audit.fault_in_rerun(batch, timer, probe, 0) or audit.fault_in_rerun(batch, timer, probe, last)
            self._overwrite_weights(trials.activations.source)
            if found:
                reason = f"With new weights at the same address, {found.fault}. Keep nothing of them between calls."
                return replace(failed, reason=reason, diagnosis=found.diagnosis)

        if impossible := measured.work.too_fast(timer.median_us, roofline.ceiling(self.job)):
            return replace(failed, verdict="error", reason=f"{stage or 'The block'} {impossible}")
        return None

    def _overwrite_weights(self, new: HFBlock) -> None:
        for source in self.kept.sources:
            source.load_state_dict(new.state_dict())  # in place
