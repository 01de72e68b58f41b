"""The weights and inputs that every variant is tried on, the edge cases of `task=verify`, and the right answers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import STEPS, HFBlock
from gpt2block.core.precision import torch_dtype
from gpt2block.families import family_of
from gpt2block.models.blocks import duplicate, load, random_block, random_input
from gpt2block.results.job import Case, Job
from gpt2block.results.padding import spread
from gpt2block.results.result import Input
from gpt2block.verify import tolerance
from gpt2block.verify.kv_cases import SPARE, CacheContents, recorded_cache, sensitive_cache
from gpt2block.verify.quantised import dequantised, emulated
from gpt2block.verify.reference import Reference, ends_on_residual, left_padding

PROBE_SCALE = 2**-8  # small enough for eps to matter, and for the residual not to drown a dropped bias
ODD_LENGTHS = (17, 131)  # the longer one ends three rows into a second tile of 128
ODD_CONTEXT = 37
SHAPES = ((3, 1), (3, 15), (1, 127), (1, 129))  # around the edges of tiles
GPU_SHAPES = ((1, 1023),)  # too slow for Triton's interpreter
SMALL = (2, 33)
DECODED = 11  # rows of one token, in place of SMALL
PASTS = (0, 1, 63, 64)  # around the edge of a tile of keys
OTHER_PADDING = 0.3  # at other shapes, since a share near 0 or 1 would leave little to go wrong
STARTS = (0, 1, 63, 64, 65, 128)  # around the edges of tiles of keys
OUTLIER, SHIFT = 3000, 10  # as in GPT-2's first token, and a row's mean in deviations
LATER_GAIN = -8
QKV_GAIN, FC_GAIN = 4, 16  # for scores past ±100 and GELU inputs past ±60


@dataclass(frozen=True)
class Expected:
    """What some steps are given, as `(batch, seq, features)`, and what they must give back."""

    value: Tensor
    residual: Tensor
    value_out: tolerance.Answer
    residual_out: tolerance.Answer


@dataclass(eq=False)
class Trial:
    """One block and one input. Answers are worked out on first use, and shared by all variants."""

    name: str
    source: HFBlock
    x: Tensor
    allowed: tolerance.Tolerance
    case: Case
    cached: CacheContents | None = None
    starts: tuple[int, ...] = ()  # each row's first real position, if the case has padding
    change: Callable[[Expected], Expected] = lambda expected: expected  # to what each span is given or held to
    references: tuple[Reference, ...] = ()  # copies of `source`, which `replace` shares with a trial of another input

    def __post_init__(self) -> None:
        precision, causal = self.case.precision, self.case.causal
        self.cached = self.cached and self.cached.fitted_to(self.case.cache_format, self.source, self.x)
        self.references = self.references or (
            Reference(self.source, torch.float64, causal, dequantised(precision)),
            Reference(self.source, torch_dtype(precision.stock.name), causal, emulated(precision)),
        )
        self._known: dict[tuple[str, ...], Expected] = {}

    @property
    def padded(self) -> Tensor | None:
        """A `(batch, seq)` mask of the new tokens that are padding, whose outputs may be anything."""
        if not self.starts:
            return None
        pasts = self.cached.past if self.cached else [0] * len(self.starts)
        firsts = [start - past for start, past in zip(self.starts, pasts, strict=True)]
        return left_padding(firsts, self.x.shape[1], self.x.device)

    def cached_for(self, steps: tuple[str, ...]) -> CacheContents | None:
        return self.cached if "attention" in steps else None

    def expect(self, steps: tuple[str, ...]) -> Expected:
        return self.change(self._unchanged(steps))

    def answers(self, steps: tuple[str, ...], value: Tensor, residual: Tensor) -> Expected:
        """For these inputs, with the trial's cache and padding."""
        precision = self.case.precision.of(steps)
        exact = self._run(self.references[0], steps, value, residual)
        stock = self._run(self.references[1], steps, value, residual, rounds_new=True)
        value_out = residual_out = tolerance.answer(exact[1], stock[1], residual, precision)
        if not ends_on_residual(steps):
            value_out = tolerance.answer(exact[0], stock[0], None, precision)
        return Expected(value, residual, value_out, residual_out)

    @functools.cached_property
    def format_error(self) -> float | None:
        """How far quantising alone moves what the block adds to its input, as a share of that, in float64."""
        changes, unquantised = emulated(self.case.precision), self.cached.unquantised if self.cached else ()
        if not changes and not unquantised:
            return None
        references = [Reference(self.source, torch.float64, self.case.causal, each) for each in ((), changes)]
        plain = self._run(references[0], STEPS, self.x, self.x, kv=unquantised)[0]
        quantised = self._run(references[1], STEPS, self.x, self.x, rounds_new=True)[0]
        shares = tolerance.rms(quantised - plain) / tolerance.rms(plain - self.x)
        return tolerance.finite((shares if self.padded is None else shares[~self.padded]).nanmean())

    def _run(
        self,
        reference: Reference,
        steps: tuple[str, ...],
        value: Tensor,
        residual: Tensor,
        kv: tuple[Tensor, ...] = (),
        rounds_new: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """A kernel may attend to the new tokens as they are, or as an FP8 cache holds them: `rounds_new`."""
        cached, pasts = self.cached_for(steps), self.cached.past if self.cached else ()
        kv = kv or ((cached.k, cached.v) if cached else ())
        return reference.run(
            steps, value, residual, kv, pasts, self.starts, cached.scales if cached and rounds_new else ()
        )

    def tensors(self) -> Iterator[Tensor]:
        """All that a verdict rests on, with the answers that have been worked out so far."""
        yield self.x
        yield from (self.cached.k, self.cached.v) if self.cached else ()
        for block in (self.source, *(reference.block for reference in self.references)):
            yield from block.parameters()
        for known in self._known.values():
            yield from (known.value, known.residual)
            for answer in (known.value_out, known.residual_out):
                yield from (answer.exact, answer.unit)

    def _unchanged(self, steps: tuple[str, ...]) -> Expected:
        if steps not in self._known:
            self._known[steps] = self.answers(steps, *self._inputs(STEPS.index(steps[0])))
        return self._known[steps]

    def _inputs(self, position: int) -> tuple[Tensor, Tensor]:
        """The right answer of the step before, rounded. So no span is blamed for an earlier one's fault."""
        if position == 0:
            return self.x, self.x
        before = self._unchanged(STEPS[position - 1 : position])
        value = before.value_out.exact.to(self.x.dtype)
        return value, value if before.value_out is before.residual_out else before.residual


@dataclass(frozen=True)
class Trials:
    activations: Trial
    refill: Trial  # the same block and shape, with other values
    probes: tuple[Trial, ...]  # all of one block
    input: Input


@dataclass(frozen=True)
class Sampler:
    """Draws the probes' inputs, caches and padding."""

    job: Job
    generator: torch.Generator
    for_edge_cases: bool = False  # their caches are made from unrounded values, and have NaN where they are unfilled

    def normal(self, batch: int, seq: int) -> Tensor:
        return random_input(self.job.model, batch, seq, self.generator)

    def hidden(self, batch: int, seq: int) -> Tensor:
        return (PROBE_SCALE * self.normal(batch, seq)).to(torch_dtype(self.job.case.dtype))

    @property
    def keeps_shape(self) -> bool:
        return self.job.trials == "shape"

    @property
    def small(self) -> tuple[int, int]:
        """The shape of the trials that are about values."""
        return (self.job.case.batch, self.job.case.seq) if self.keeps_shape else SMALL

    def as_in_case(self, x: Tensor) -> Tensor:
        """For decode, the first tokens of a `small` input as rows of their own."""
        return x[0, :DECODED, None] if decodes(self.job.case) and not self.keeps_shape else x

    @property
    def context(self) -> int:
        """Of the trials that are not at the case's own shape."""
        return self.job.case.context if self.keeps_shape or not self.job.case.context else ODD_CONTEXT

    def starts(self, x: Tensor) -> tuple[int, ...]:
        """Of those trials, if the case has padding."""
        case = self.job.case
        if self.keeps_shape or not case.padding:
            return case.starts
        return spread(OTHER_PADDING, len(x), self.context + x.shape[1])

    def cache(
        self, source: HFBlock, x: Tensor, starts: tuple[int, ...], context: int = 0, spare: int = SPARE
    ) -> CacheContents | None:
        """With `context` positions filled in every row, if the case has a cache."""
        if not self.job.case.context:
            return None
        context = context or self.context
        filler = PROBE_SCALE * self.normal(len(x), context + x.shape[1] + spare)
        filler = filler if self.for_edge_cases else filler.to(x.dtype)
        return sensitive_cache(source, x, [context] * len(x), starts, filler, nan_beyond=self.for_edge_cases)

    def trial(self, probe: Trial, name: str, x: Tensor) -> Trial:
        starts = self.starts(x)
        return replace(probe, name=name, x=x, cached=self.cache(probe.source, x, starts), starts=starts)


def prepare(job: Job, device: torch.device) -> Trials:
    case = job.case
    context = case.context
    generator = torch.Generator(device).manual_seed(job.seed)
    source, hidden, origin = load(job.model, 2 * case.batch, context + case.seq, generator)
    source = source.to(torch_dtype(case.dtype))
    first, second = hidden.to(torch_dtype(case.dtype)).chunk(2)
    if not all(tensor.isfinite().all() for tensor in (first, second, *source.parameters())):
        raise UsageError(
            f"model={job.model.name} has weights or activations that are not finite in {case.dtype}. "
            "Try dtype=fp32, and if that fails too, another checkpoint."
        )
    if starts := case.starts:
        first, second = behind_padding(first, starts), behind_padding(second, starts)
    x = first[:, context:].contiguous()
    activations = Trial("input", source, x, tolerance.ACTIVATIONS, case, recorded_cache(source, first, context), starts)
    x = second[:, context:].contiguous()
    refill = replace(activations, name="second input", x=x, cached=recorded_cache(source, second, context))
    return Trials(activations, refill, probes(job, generator), origin)


def behind_padding(hidden: Tensor, starts: tuple[int, ...]) -> Tensor:
    """Each row's text begins at its start, as in a real batch. The tokens that no longer fit serve as its padding."""
    return torch.stack([row.roll(start, 0) for row, start in zip(hidden, starts, strict=True)])


def probes(job: Job, generator: torch.Generator) -> tuple[Trial, ...]:
    """A random block at the case's shape, and at an odd length unless that shape covers it or is the only one."""
    case = job.case
    sampler = Sampler(job, generator)
    source = random_block(job.model, generator, output_gain=PROBE_SCALE).to(torch_dtype(case.dtype))
    x = sampler.hidden(case.batch, case.seq)
    spare = 0 if case.repack else SPARE  # there the probe also goes through the timed calls' caches
    cached = sampler.cache(source, x, case.starts, case.context, spare)
    probe = Trial("probe", source, x, tolerance.PROBE, case, cached, case.starts)
    shortest, longest = ODD_LENGTHS
    if sampler.keeps_shape or (not case.context and not case.padding and case.seq % 2 and case.seq >= shortest):
        return (probe,)
    odd = 1 if decodes(case) else min(max(case.seq | 1, shortest), longest)
    name = f"probe at seq={odd} context={ODD_CONTEXT}" if case.context else f"probe at seq={odd}"
    return probe, sampler.trial(probe, name, sampler.hidden(2, odd))


def decodes(case: Case) -> bool:
    """One new token may have kernels of its own, so a trial must keep to one to reach them."""
    return case.context > 0 and case.seq == 1


def edge_shapes(probe: Trial, sampler: Sampler) -> list[Trial]:
    """The other shapes that `task=verify` tries, on the probe's weights."""
    if sampler.keeps_shape:
        return []
    case = probe.case
    shapes = SHAPES + GPU_SHAPES if probe.x.is_cuda else SHAPES
    trials = [sampler.trial(probe, f"probe at seq={seq}", sampler.hidden(batch, seq)) for batch, seq in shapes]
    if case.context:
        seq = min(case.seq, ODD_LENGTHS[1])
        # The new tokens fill that row, and the next has no room for them.
        last = case.cache_format.capacity_for(max(case.context, *PASTS) + seq) - seq
        pasts = (*PASTS, last // 2, last, last + 1)
        x = sampler.hidden(len(pasts), seq)
        starts = tuple(int(OTHER_PADDING * (past + seq)) for past in pasts) if case.padding else ()
        filler = sampler.hidden(len(pasts), last + seq)
        cached = sensitive_cache(probe.source, x, pasts, starts, filler, nan_beyond=True)
        trials.append(replace(probe, name=f"probe with past={listed(pasts)}", x=x, cached=cached, starts=starts))
    if case.padding:
        trials.append(edge_starts(probe, sampler))
    return trials


def edge_starts(probe: Trial, sampler: Sampler) -> Trial:
    """Its last row has a single real token."""
    longest = ODD_LENGTHS[1]
    context, seq = (longest - 1, 1) if decodes(probe.case) else (sampler.context, longest)
    starts = (*STARTS, context + seq - 1)
    x = sampler.hidden(len(starts), seq)
    cached = sampler.cache(probe.source, x, starts, context)
    return replace(probe, name=f"probe with start={listed(starts)}", x=x, cached=cached, starts=starts)


def listed(counts: tuple[int, ...]) -> str:
    return ",".join(map(str, counts))


def edge_values(probe: Trial, sampler: Sampler) -> list[Trial]:
    """The other inputs that `task=verify` tries, on the probe's weights."""
    batch, seq = sampler.small
    x = sampler.normal(batch, seq)
    tokens = x if seq > 1 else x.transpose(0, 1)
    tokens[:, ::8, x.shape[-1] // 2] = OUTLIER
    tokens[:, 1::8] = 0
    tokens[:, 2::8] += SHIFT
    outliers = sampler.trial(probe, "input with outliers", sampler.as_in_case(x).to(probe.x.dtype))
    trials = [replace(outliers, allowed=tolerance.ACTIVATIONS)]
    if probe.case.causal and seq > 1:
        unchanged = sampler.trial(probe, "probe with later tokens changed", sampler.hidden(batch, seq))
        trials.append(replace(unchanged, change=later_tokens_changed))
    return trials


def huge_values(probe: Trial, sampler: Sampler) -> Trial:
    """A softmax of huge random scores magnifies any rounding, so all that is asked is a finite output."""
    source = duplicate(probe.source)
    for step, gain in (("qkv", QKV_GAIN), ("mlp", FC_GAIN)):
        source.get_parameter(family_of(source).parameters[step][0]).mul_(gain)
    x = sampler.as_in_case(sampler.normal(*sampler.small)).to(probe.x.dtype)
    name = f"probe with huge scores and {family_of(source).activation} inputs"
    starts = sampler.starts(x)
    cached = sampler.cache(source, x, starts)
    return Trial(name, source, x, tolerance.ACTIVATIONS, probe.case, cached, starts, change=excused)


def later_tokens_changed(expected: Expected) -> Expected:
    """The earlier tokens keep their answers, and the later ones grow enough for a slight leak to show."""
    first = expected.value.shape[1] // 2
    value = expected.value.clone()
    value[:, first:] *= LATER_GAIN
    residual = value if expected.residual is expected.value else expected.residual
    return excused(replace(expected, value=value, residual=residual), first)


def excused(expected: Expected, first: int = 0) -> Expected:
    """From token `first` on, any finite output is right."""

    def excuse(answer: tolerance.Answer) -> tolerance.Answer:
        unit = answer.unit.clone()
        unit[:, first:] = torch.inf
        return tolerance.Answer(answer.exact, unit)

    value_out = excuse(expected.value_out)
    residual_out = value_out if expected.residual_out is expected.value_out else excuse(expected.residual_out)
    return replace(expected, value_out=value_out, residual_out=residual_out)
