"""Times the contenders that passed, and checks what the timed calls wrote."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from gpt2block import cards, contract, roofline
from gpt2block.block import Block
from gpt2block.contract import STEPS, Bounds
from gpt2block.job import Contender, Job
from gpt2block.models.blocks import HFBlock, duplicate
from gpt2block.plan import narrowest
from gpt2block.result import Method, Rates, Run, Time
from gpt2block.timing.calls import block_call, with_caches
from gpt2block.timing.estimate import estimate
from gpt2block.timing.laps import GraphLap, Lap
from gpt2block.verdict.bench import Announce, Finding, build, inspect, spans_for
from gpt2block.verdict.judge import stage_name
from gpt2block.verdict.trials import Trial, Trials

LAYERS = 12  # the fewest calls in a lap on a GPU
SHORT_SPAN_CALLS, SHORT_SPAN_TOKENS = 48, 2048  # spans of a few microseconds need more, to dwarf the graph's launch
MOST_COPIES = 96
CACHE_FACTOR = 2  # a lap's weights and keys are this many times the L2 cache, so none is there when its turn returns


@dataclass(frozen=True)
class Schedule:
    rounds: int
    rest: float  # seconds before each turn, so that none inherits the heat and power debt of the one before


BLOCKS, SPANS, PLAIN_CALLS = Schedule(25, 0.01), Schedule(11, 0.002), Schedule(7, 0.002)
ON_CPU = Schedule(11, 0)


@dataclass
class Entry:
    """One lap in a race, and what has been seen of it."""

    contender: Contender
    steps: tuple[str, ...]
    lap: Lap
    caches: list[Bounds]  # one for each copy of the weights, or none
    samples: list[float] = field(default_factory=list)
    clocks: list[int | None] = field(default_factory=list)


class Race:
    def __init__(self, job: Job, trials: Trials, announce: Announce) -> None:
        self._job, self._trials, self._announce = job, trials, announce
        self._clock = cards.clock_reader(job.card) if job.card else lambda: None
        self._sources: list[HFBlock] = []

    def run(self, contenders: Sequence[Contender], verified: Mapping[str, Run]) -> dict[str, Run]:
        """The verified runs with their times, or with the fault that timing exposed."""
        needs = {name: max(copies(self._job, span.steps) for span in run.spans) for name, run in verified.items()}
        self._announce("Copying the weights", None)
        sources = self._sources = [duplicate(self._trials.activations.source) for _ in range(max(needs.values()))]
        blocks = {}
        for contender in contenders:
            self._announce(f"Preparing to time {contender.name}", contender)
            blocks[contender.name] = [build(contender, s, self._job.case) for s in sources[: needs[contender.name]]]
        runs = self._time_blocks(contenders, blocks, verified)
        for contender in contenders:
            if runs[contender.name].verdict == "pass":
                runs[contender.name] = self._time_spans(contender, blocks[contender.name], runs[contender.name])
        return runs

    def _time_blocks(
        self, contenders: Sequence[Contender], blocks: Mapping[str, list[Block]], verified: Mapping[str, Run]
    ) -> dict[str, Run]:
        def enter(contender: Contender, graph: bool) -> Entry:
            calls = [block_call(block, self._job.case) for block in blocks[contender.name]]
            return self._enter(contender, STEPS, calls, graph)

        entries = [enter(contender, method(self._job, contender) == "graph") for contender in contenders]
        self._take_turns(entries, BLOCKS, "Timing the block")
        plain = entries
        if self._job.card:
            plain = [enter(contender, graph=False) for contender in contenders]
            self._take_turns(plain, PLAIN_CALLS, "Timing plain calls")

        runs = {}
        for entry, plain_entry in zip(entries, plain, strict=True):
            run, measured = verified[entry.contender.name], estimate(entry.samples)
            clocks = [clock for clock in entry.clocks if clock]
            refused = self._audit(run, entry) or (None if plain_entry is entry else self._audit(run, plain_entry))
            runs[run.name] = refused or replace(
                run,
                timing=method(self._job, entry.contender),
                time=measured,
                plain_call=estimate(plain_entry.samples),
                rates=self._rates(STEPS, measured),
                sm_clock_mhz=statistics.median_low(clocks) if clocks else None,
            )
        return runs

    def _time_spans(self, contender: Contender, blocks: Sequence[Block], run: Run) -> Run:
        if len(run.spans) == 1:
            return replace(run, spans=(replace(run.spans[0], time=run.time, rates=run.rates),))
        if self._job.case.repack:  # the audit left them with other weights
            for block in blocks:
                block.refresh()
        entries = [
            self._enter(contender, alike[0].steps, [span.run for span in alike], run.timing == "graph")
            for alike in zip(*(narrowest(spans_for(block, self._trials.activations)) for block in blocks), strict=True)
        ]
        self._take_turns(entries, SPANS, "Timing the stages")
        spans = []
        for span, entry in zip(run.spans, entries, strict=True):
            if refused := self._audit(run, entry):
                return refused
            measured = estimate(entry.samples)
            spans.append(replace(span, time=measured, rates=self._rates(span.steps, measured)))
        return replace(run, spans=tuple(spans))

    def _enter(self, contender: Contender, steps: tuple[str, ...], runs: list[contract.Run], graph: bool) -> Entry:
        self._announce(f"Preparing to time {contender.name}", contender)
        case, trial = self._job.case, self._trials.activations
        calls, caches = with_caches(runs[: copies(self._job, steps)], trial, steps)
        if self._job.card and steps != STEPS and case.batch * case.seq <= SHORT_SPAN_TOKENS:
            calls *= math.ceil(SHORT_SPAN_CALLS / len(calls))
        expected = trial.expect(steps)
        lap = (GraphLap if graph else Lap)(calls, expected.value, expected.residual)
        lap.run()
        lap.poison()
        restock(caches, trial)
        lap.wait()
        return Entry(contender, steps, lap, caches)

    def _take_turns(self, entries: list[Entry], schedule: Schedule, doing: str) -> None:
        schedule = schedule if self._job.card else ON_CPU
        for round_ in range(schedule.rounds):
            first = round_ % len(entries)
            for entry in entries[first:] + entries[:first]:
                self._announce(doing, entry.contender)
                time.sleep(schedule.rest)
                entry.samples.append(entry.lap.measure(lambda: entry.clocks.append(self._clock())))  # noqa: B023

    def _audit(self, run: Run, entry: Entry) -> Run | None:
        """The run without its times, if the lap wrote a wrong result or was faster than the card can be."""
        self._announce("Checking what the timed calls wrote", entry.contender)
        lap, steps, stage = entry.lap, entry.steps, stage_name(entry.steps)
        untimed = Run(run.name, "fail", None, stage, run.stages, run.check, run.spans)

        def fault_against(trial: Trial) -> Finding | None:
            caches = (entry.caches[0], entry.caches[-1]) if entry.caches else (None, None)
            findings = (inspect(out, trial, steps, cache) for out, cache in zip(lap.outputs, caches, strict=False))
            return next((finding for finding in findings if finding.fault), None)

        def rerun(trial: Trial) -> Finding | None:
            lap.value.copy_(trial.x.flatten(0, 1))
            lap.poison()
            restock(entry.caches, trial)
            lap.run()
            lap.wait()
            return fault_against(trial)

        found = fault_against(self._trials.activations)
        if not found and steps == STEPS:
            found = rerun(self._trials.refill)
        if not found and steps == STEPS and self._job.case.repack:
            probe = self._trials.probes[0]
            self._overwrite_weights(probe.source)
            found = rerun(probe)
            self._overwrite_weights(self._trials.activations.source)
            if found:
                reason = f"With new weights at the same address, {found.fault}. Keep nothing of them between calls."
                return replace(untimed, reason=reason, diagnosis=found.diagnosis)
        if found:
            hint = " A CUDA graph replays only what was launched on the current stream." * isinstance(lap, GraphLap)
            reason = f"In the timed calls of {stage or 'the block'}, {found.fault}.{hint}"
            return replace(untimed, reason=reason, diagnosis=found.diagnosis)

        peak, median = self._job.peak, statistics.median(entry.samples)
        if peak and median < (floor := self._work(steps).floor_us(peak)):
            reason = (
                f"{stage or 'The block'} was timed at {median:.1f} µs, and this card needs {floor:.1f} µs at least."
            )
            return replace(untimed, verdict="error", reason=f"{reason} Some of its work escaped the timing.")
        return None

    def _overwrite_weights(self, new: HFBlock) -> None:
        for source in self._sources:
            for parameter, values in zip(source.parameters(), new.parameters(), strict=True):
                parameter.copy_(values)

    def _work(self, steps: tuple[str, ...]) -> roofline.Work:
        return roofline.work(steps, self._job.case, self._job.model.architecture)

    def _rates(self, steps: tuple[str, ...], measured: Time) -> Rates:
        work, us = self._work(steps), measured.median_us
        best = work.roofline_us(self._job.peak) if self._job.peak else None
        return Rates(work.flops / us / 1e6, work.bytes / us / 1e3, best, best and best / us)


def restock(caches: Sequence[Bounds], trial: Trial) -> None:
    """Fills them with the trial's cache, which lacks the new tokens."""
    for cache in caches:
        assert trial.history
        trial.history.bounds(reuse=cache)


def copies(job: Job, steps: tuple[str, ...]) -> int:
    """How many copies of the weights and the cache a lap of these steps goes through."""
    if not job.card:
        return 1
    if not {"qkv", "proj", "mlp"} & set(steps) and not (job.case.context and "attention" in steps):
        return LAYERS
    cache = torch.cuda.get_device_properties(job.card.ordinal).L2_cache_size
    streamed = roofline.work(steps, job.case, job.model.architecture).streamed_bytes
    return min(max(math.ceil(CACHE_FACTOR * cache / streamed), LAYERS), MOST_COPIES)


def method(job: Job, contender: Contender) -> Method:
    if not job.card:
        return "cpu"
    return "graph" if contender.capturable else "stream"
