"""The weights and inputs that every variant is tried on, and the right answers."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import STEPS, HFBlock
from gpt2block.core.precision import torch_dtype
from gpt2block.models.blocks import load, random_block, random_input
from gpt2block.results.job import Case, Job
from gpt2block.results.result import Input
from gpt2block.verify import tolerance
from gpt2block.verify.kv_cases import SPARE, CacheContents, recorded_cache, sensitive_cache
from gpt2block.verify.reference import Reference, ends_on_residual

PROBE_SCALE = 2**-8  # small enough for eps to matter, and for the residual not to drown a dropped bias
ODD_LENGTHS = (17, 131)  # the longer one ends three rows into a second tile of 128
ODD_CONTEXT = 37


@dataclass(frozen=True)
class Expected:
    """What some steps are given, as `(batch, seq, features)`, and what they must give back."""

    value: Tensor
    residual: Tensor
    value_out: tolerance.Answer
    residual_out: tolerance.Answer


class Trial:
    """One block and one input. Answers are worked out on first use, and shared by all variants."""

    def __init__(
        self,
        name: str,
        source: HFBlock,
        x: Tensor,
        allowed: tolerance.Tolerance,
        case: Case,
        cached: CacheContents | None = None,
    ) -> None:
        self.name = name
        self.source = source
        self.x = x
        self.allowed = allowed
        self.case = case
        self.cached = cached
        self._exact = Reference(source, torch.float64, case.causal)
        self._stock = Reference(source, torch_dtype(case.precision.stock.name), case.causal)
        self._known: dict[tuple[str, ...], Expected] = {}

    def with_input(
        self, name: str, x: Tensor, allowed: tolerance.Tolerance, cached: CacheContents | None = None
    ) -> "Trial":
        """Shares this trial's copies of the weights."""
        other = copy.copy(self)
        other.name = name
        other.x = x.to(self.x.dtype)
        other.allowed = allowed
        other.cached = cached
        other._known = {}
        return other

    def cached_for(self, steps: tuple[str, ...]) -> CacheContents | None:
        return self.cached if "attention" in steps else None

    def expect(self, steps: tuple[str, ...]) -> Expected:
        if steps not in self._known:
            value, residual = self._inputs(STEPS.index(steps[0]))
            cached = self.cached_for(steps)
            cache = ((cached.k, cached.v), cached.past) if cached else ()
            exact = self._exact.run(steps, value, residual, *cache)
            stock = self._stock.run(steps, value, residual, *cache)
            value_out = residual_out = tolerance.answer(exact[1], stock[1], residual, self.case.precision)
            if not ends_on_residual(steps):
                value_out = tolerance.answer(exact[0], stock[0], None, self.case.precision)
            self._known[steps] = Expected(value, residual, value_out, residual_out)
        return self._known[steps]

    def _inputs(self, position: int) -> tuple[Tensor, Tensor]:
        """The right answer of the step before, rounded. So no span is blamed for an earlier one's fault."""
        if position == 0:
            return self.x, self.x
        before = self.expect(STEPS[position - 1 : position])
        value = before.value_out.exact.to(self.x.dtype)
        return value, value if before.value_out is before.residual_out else before.residual


@dataclass(frozen=True)
class Trials:
    activations: Trial
    refill: Trial  # the same block and shape, with other values
    probes: tuple[Trial, ...]  # all of one block
    input: Input


def prepare(job: Job, device: torch.device) -> Trials:
    case, dtype = job.case, torch_dtype(job.case.dtype)
    generator = torch.Generator(device).manual_seed(job.seed)
    source, hidden, origin = load(job.model, 2 * case.batch, case.context + case.seq, generator)
    source = source.to(dtype)
    first, second = hidden.to(dtype).chunk(2)
    if not all(tensor.isfinite().all() for tensor in (first, second, *source.parameters())):
        raise UsageError(
            f"model={job.model.name} has weights or activations that are not finite in {case.dtype}. "
            "Try dtype=fp32, and if that fails too, another checkpoint."
        )
    probe = random_block(job.model, generator, output_gain=PROBE_SCALE).to(dtype)

    def probe_input(batch: int, seq: int) -> Tensor:
        return (PROBE_SCALE * random_input(job.model, batch, seq, generator)).to(dtype)

    def probe_cached(x: Tensor, context: int, spare: int = SPARE) -> CacheContents | None:
        if not case.context:
            return None
        return sensitive_cache(probe, x, [context] * len(x), probe_input(len(x), context + x.shape[1] + spare))

    def split(hidden: Tensor) -> tuple[Tensor, CacheContents | None]:
        return hidden[:, case.context :].contiguous(), recorded_cache(
            source, hidden, case.context
        ) if case.context else None

    x = probe_input(case.batch, case.seq)
    spare = 0 if case.repack else SPARE  # there the probe also goes through the timed calls' caches
    probes = [Trial("probe", probe, x, tolerance.PROBE, case, probe_cached(x, case.context, spare))]
    shortest, longest = ODD_LENGTHS
    if case.context or case.seq % 2 == 0 or case.seq < shortest:
        odd = 1 if decodes(case) else min(max(case.seq | 1, shortest), longest)
        name = f"probe at seq={odd} context={ODD_CONTEXT}" if case.context else f"probe at seq={odd}"
        x = probe_input(2, odd)
        probes.append(probes[0].with_input(name, x, tolerance.PROBE, probe_cached(x, ODD_CONTEXT)))
    first, cached = split(first)
    second, second_cached = split(second)
    activations = Trial("input", source, first, tolerance.ACTIVATIONS, case, cached)
    refill = activations.with_input("second input", second, tolerance.ACTIVATIONS, second_cached)
    return Trials(activations, refill, tuple(probes), origin)


def decodes(case: Case) -> bool:
    """One new token may have kernels of its own, so a trial must keep to one to reach them."""
    return case.context > 0 and case.seq == 1
