"""The weights and inputs that every contender is tried on, and the right answers."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2block.contract import STEPS, stock_dtype, torch_dtype
from gpt2block.job import Case, Job, Refusal
from gpt2block.models.blocks import HFBlock, random_block, random_input
from gpt2block.models.load import load
from gpt2block.result import Input
from gpt2block.verdict import rule
from gpt2block.verdict.history import SPARE, History, recorded, telling
from gpt2block.verdict.reference import Reference, ends_on_residual

PROBE_SCALE = 2**-8  # small enough for eps to matter, and for the residual not to drown a dropped bias
ODD_LENGTHS = (17, 131)  # the longer one ends three rows into a second tile of 128
ODD_CONTEXT = 37


@dataclass(frozen=True)
class Expected:
    """What some steps are given, as `(batch, seq, features)`, and what they must give back."""

    value: Tensor
    residual: Tensor
    value_out: rule.Answer
    residual_out: rule.Answer


class Trial:
    """One block and one input. Answers are worked out on first use, and shared by all contenders."""

    def __init__(
        self,
        name: str,
        source: HFBlock,
        x: Tensor,
        allowance: rule.Allowance,
        case: Case,
        history: History | None = None,
    ) -> None:
        self.history = history
        self.name, self.source, self.x, self.allowance, self._matmul = name, source, x, allowance, case.matmul
        self._exact = Reference(source, torch.float64, case.causal)
        self._own = Reference(source, torch_dtype(stock_dtype(case.matmul)), case.causal)
        self._known: dict[tuple[str, ...], Expected] = {}

    def with_input(self, name: str, x: Tensor, allowance: rule.Allowance, history: History | None = None) -> "Trial":
        """Shares this trial's copies of the weights."""
        other = copy.copy(self)
        other.name, other.x, other.allowance, other._known = name, x.to(self.x.dtype), allowance, {}
        other.history = history
        return other

    def history_for(self, steps: tuple[str, ...]) -> History | None:
        return self.history if "attention" in steps else None

    def expect(self, steps: tuple[str, ...]) -> Expected:
        if steps not in self._known:
            value, residual = self._inputs(STEPS.index(steps[0]))
            history = self.history_for(steps)
            exact, own = (reference.run(steps, value, residual, history) for reference in (self._exact, self._own))
            residual_out = rule.answer(exact[1], own[1], residual, self._matmul)
            value_out = residual_out if ends_on_residual(steps) else rule.answer(exact[0], own[0], None, self._matmul)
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
    source, (first, second) = source.to(dtype), hidden.to(dtype).chunk(2)
    if not all(tensor.isfinite().all() for tensor in (first, second, *source.parameters())):
        raise Refusal(
            f"model={job.model.name} has weights or activations that are not finite in {case.dtype}. "
            "Try dtype=fp32, and if that fails too, another checkpoint."
        )
    probe = random_block(job.model, generator, output_gain=PROBE_SCALE).to(dtype)

    def probe_input(batch: int, seq: int) -> Tensor:
        return (PROBE_SCALE * random_input(job.model, batch, seq, generator)).to(dtype)

    def probe_history(x: Tensor, context: int, spare: int = SPARE) -> History | None:
        if not case.context:
            return None
        return telling(probe, x, [context] * len(x), probe_input(len(x), context + x.shape[1] + spare))

    def split(hidden: Tensor) -> tuple[Tensor, History | None]:
        return hidden[:, case.context :].contiguous(), recorded(source, hidden, case.context) if case.context else None

    x = probe_input(case.batch, case.seq)
    spare = 0 if case.repack else SPARE  # there the probe also goes through the timed calls' caches
    probes = [Trial("probe", probe, x, rule.PROBE, case, probe_history(x, case.context, spare))]
    shortest, longest = ODD_LENGTHS
    if case.context or case.seq % 2 == 0 or case.seq < shortest:
        odd = 1 if decodes(case) else min(max(case.seq | 1, shortest), longest)
        name, x = f"probe at seq={odd}" + f" context={ODD_CONTEXT}" * bool(case.context), probe_input(2, odd)
        probes.append(probes[0].with_input(name, x, rule.PROBE, probe_history(x, ODD_CONTEXT)))
    (first, history), (second, second_history) = split(first), split(second)
    activations = Trial("input", source, first, rule.ACTIVATIONS, case, history)
    refill = activations.with_input("second input", second, rule.ACTIVATIONS, second_history)
    return Trials(activations, refill, tuple(probes), origin)


def decodes(case: Case) -> bool:
    """One new token may have kernels of its own, so a trial must keep to one to reach them."""
    return case.context > 0 and case.seq == 1
