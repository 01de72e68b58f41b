"""What `task=verify` tries beyond the case's own shape."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.job import Case
from gpt2block.models.blocks import HFBlock, duplicate
from gpt2block.verdict import rule
from gpt2block.verdict.history import SPARE, History, telling
from gpt2block.verdict.trials import ODD_CONTEXT, ODD_LENGTHS, PROBE_SCALE, Expected, Trial, decodes

SHAPES = ((3, 1), (3, 15), (1, 127), (1, 129))  # around the edges of tiles
GPU_SHAPES = ((1, 1023),)  # too slow for Triton's interpreter
SMALL = (2, 33)
DECODED = 11  # rows of one token, in place of SMALL
PASTS = (0, 1, 63, 64)  # around the edge of a tile of keys
OUTLIER, SHIFT = 3000, 10  # as in GPT-2's first token, and a row's mean in deviations
LATER_GAIN = -8
QKV_GAIN, FC_GAIN = 4, 16  # for scores past ±100 and GELU inputs past ±60


class Variation(Trial):
    """Another trial, with a change to what each span is given or held to."""

    def __init__(self, name: str, base: Trial, change: Callable[[Expected], Expected]) -> None:
        self.name, self.source, self.x, self.allowance = name, base.source, base.x, base.allowance
        self._base, self._change, self.history = base, change, base.history

    def expect(self, steps: tuple[str, ...]) -> Expected:
        return self._change(self._base.expect(steps))


def on_probe(probe: Trial, case: Case, generator: torch.Generator) -> list[Trial]:
    """Trials that share the probe's weights."""

    def normal(shape: tuple[int, int]) -> Tensor:
        return torch.randn(*shape, probe.x.shape[-1], generator=generator, device=generator.device)

    def given(name: str, x: Tensor, allowance: rule.Allowance) -> Trial:
        x = x.to(probe.x.dtype)
        return probe.with_input(name, x, allowance, history_for(probe.source, x, case, generator))

    def scaled(name: str, shape: tuple[int, int]) -> Trial:
        return given(name, PROBE_SCALE * normal(shape), rule.PROBE)

    shapes = SHAPES + GPU_SHAPES * probe.x.is_cuda
    trials = [scaled(f"probe at seq={seq}", (batch, seq)) for batch, seq in shapes]
    x = normal(SMALL)
    x[:, ::8, x.shape[-1] // 2] = OUTLIER
    x[:, 1::8] = 0
    x[:, 2::8] += SHIFT
    trials.append(given("input with outliers", as_in(case, x), rule.ACTIVATIONS))
    if case.causal:
        trials.append(Variation("probe with later tokens changed", scaled("", SMALL), later_tokens_changed))
    if case.context:
        seq = min(case.seq, ODD_LENGTHS[1])
        last = max(case.context, *PASTS)  # the new tokens fill that row, and the next has no room for them
        pasts = (*PASTS, last // 2, last, last + 1)
        x, filler = ((PROBE_SCALE * normal((len(pasts), n))).to(probe.x.dtype) for n in (seq, last + seq))
        history = telling(probe.source, x, pasts, filler, nan_beyond=True)
        trials.append(probe.with_input(f"probe with past={','.join(map(str, pasts))}", x, rule.PROBE, history))
    return trials


def history_for(source: HFBlock, x: Tensor, case: Case, generator: torch.Generator) -> History | None:
    if not case.context:
        return None
    batch, seq, width = x.shape
    filler = torch.randn(batch, ODD_CONTEXT + seq + SPARE, width, generator=generator, device=generator.device)
    return telling(source, x, [ODD_CONTEXT] * batch, PROBE_SCALE * filler, nan_beyond=True)


def as_in(case: Case, x: Tensor) -> Tensor:
    """For decode, the first tokens as rows of their own."""
    return x[0, :DECODED, None] if decodes(case) else x


def extremes(probe: Trial, case: Case, generator: torch.Generator) -> Trial:
    """Such a softmax magnifies any rounding, so all that is asked is a finite output."""
    source = duplicate(probe.source)
    source.attn.c_attn.weight.mul_(QKV_GAIN)
    source.mlp.c_fc.weight.mul_(FC_GAIN)
    x = torch.randn(*SMALL, probe.x.shape[-1], generator=generator, device=generator.device).to(probe.x.dtype)
    x = as_in(case, x)
    base = Trial("", source, x, rule.ACTIVATIONS, case, history_for(source, x, case, generator))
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
