"""What `task=verify` tries beyond the case's own shape."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.job import Case
from gpt2block.models.blocks import duplicate
from gpt2block.verdict import rule
from gpt2block.verdict.trials import PROBE_SCALE, Expected, Trial

SHAPES = ((3, 1), (3, 15), (1, 127), (1, 129))  # around the edges of tiles
GPU_SHAPES = ((1, 1023),)  # too slow for Triton's interpreter
SMALL = (2, 33)
OUTLIER, SHIFT = 3000, 10  # as in GPT-2's first token, and a row's mean in deviations
LATER_GAIN = -8
QKV_GAIN, FC_GAIN = 4, 16  # for scores past ±100 and GELU inputs past ±60


class Variation(Trial):
    """Another trial, with a change to what each span is given or held to."""

    def __init__(self, name: str, base: Trial, change: Callable[[Expected], Expected]) -> None:
        self.name, self.source, self.x, self.allowance = name, base.source, base.x, base.allowance
        self._base, self._change = base, change

    def expect(self, steps: tuple[str, ...]) -> Expected:
        return self._change(self._base.expect(steps))


def on_probe(probe: Trial, case: Case, generator: torch.Generator) -> list[Trial]:
    """Trials that share the probe's weights."""

    def normal(shape: tuple[int, int]) -> Tensor:
        return torch.randn(*shape, probe.x.shape[-1], generator=generator, device=generator.device)

    def scaled(name: str, shape: tuple[int, int]) -> Trial:
        return probe.with_input(name, PROBE_SCALE * normal(shape), rule.PROBE)

    shapes = SHAPES + GPU_SHAPES * probe.x.is_cuda
    trials = [scaled(f"probe at seq={seq}", (batch, seq)) for batch, seq in shapes]
    x = normal(SMALL)
    x[:, ::8, x.shape[-1] // 2] = OUTLIER
    x[:, 1::8] = 0
    x[:, 2::8] += SHIFT
    trials.append(probe.with_input("input with outliers", x, rule.ACTIVATIONS))
    if case.causal:
        trials.append(Variation("probe with later tokens changed", scaled("", SMALL), later_tokens_changed))
    return trials


def extremes(probe: Trial, case: Case, generator: torch.Generator) -> Trial:
    """Such a softmax magnifies any rounding, so all that is asked is a finite output."""
    source = duplicate(probe.source)
    source.attn.c_attn.weight.mul_(QKV_GAIN)
    source.mlp.c_fc.weight.mul_(FC_GAIN)
    x = torch.randn(*SMALL, probe.x.shape[-1], generator=generator, device=generator.device).to(probe.x.dtype)
    base = Trial("", source, x, rule.ACTIVATIONS, case)
    return Variation("probe with huge scores and GELU inputs", base, lambda expected: excused(expected, 0))


def later_tokens_changed(expected: Expected) -> Expected:
    """The earlier tokens keep their answers, and the later ones grow enough for a slight leak to show."""
    first = expected.value.shape[1] // 2
    value = expected.value.clone()
    value[:, first:] *= LATER_GAIN
    residual = value if expected.residual is expected.value else expected.residual
    return excused(replace(expected, value=value, residual=residual), first)


def excused(expected: Expected, first: int) -> Expected:
    """From token `first` on, any finite output is right."""

    def excuse(answer: rule.Answer) -> rule.Answer:
        unit = answer.unit.clone()
        unit[:, first:] = torch.inf
        return rule.Answer(answer.exact, unit)

    value_out = excuse(expected.value_out)
    residual_out = value_out if expected.residual_out is expected.value_out else excuse(expected.residual_out)
    return replace(expected, value_out=value_out, residual_out=residual_out)
