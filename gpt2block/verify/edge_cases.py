"""What `task=verify` tries beyond the case's own shape."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.core.family import HFBlock
from gpt2block.families import family_of
from gpt2block.models.blocks import duplicate
from gpt2block.results.job import Case
from gpt2block.verify import tolerance
from gpt2block.verify.kv_cases import SPARE, CacheContents, sensitive_cache
from gpt2block.verify.trials import ODD_CONTEXT, ODD_LENGTHS, PROBE_SCALE, Expected, Trial, decodes

SHAPES = ((3, 1), (3, 15), (1, 127), (1, 129))  # around the edges of tiles
GPU_SHAPES = ((1, 1023),)  # too slow for Triton's interpreter
SMALL = (2, 33)
DECODED = 11  # rows of one token, in place of SMALL
PASTS = (0, 1, 63, 64)  # around the edge of a tile of keys
OUTLIER, SHIFT = 3000, 10  # as in GPT-2's first token, and a row's mean in deviations
LATER_GAIN = -8
QKV_GAIN, FC_GAIN = 4, 16  # for scores past ±100 and GELU inputs past ±60


class ChangedTrial(Trial):
    """Another trial, with a change to what each span is given or held to."""

    def __init__(self, name: str, base: Trial, change: Callable[[Expected], Expected]) -> None:
        vars(self).update(vars(base), name=name)
        self._base, self._change = base, change

    def expect(self, steps: tuple[str, ...]) -> Expected:
        return self._change(self._base.expect(steps))


def on_probe(probe: Trial, case: Case, generator: torch.Generator) -> list[Trial]:
    """Trials that share the probe's weights."""

    def normal(shape: tuple[int, int]) -> Tensor:
        return torch.randn(*shape, probe.x.shape[-1], generator=generator, device=generator.device)

    def given(name: str, x: Tensor, allowed: tolerance.Tolerance) -> Trial:
        x = x.to(probe.x.dtype)
        return probe.with_input(name, x, allowed, odd_cache(probe.source, x, case, generator))

    def scaled(name: str, shape: tuple[int, int]) -> Trial:
        return given(name, PROBE_SCALE * normal(shape), tolerance.PROBE)

    shapes = SHAPES + GPU_SHAPES if probe.x.is_cuda else SHAPES
    trials = [scaled(f"probe at seq={seq}", (batch, seq)) for batch, seq in shapes]
    x = normal(SMALL)
    x[:, ::8, x.shape[-1] // 2] = OUTLIER
    x[:, 1::8] = 0
    x[:, 2::8] += SHIFT
    trials.append(given("input with outliers", as_in(case, x), tolerance.ACTIVATIONS))
    if case.causal:
        trials.append(ChangedTrial("probe with later tokens changed", scaled("", SMALL), later_tokens_changed))
    if case.context:
        seq = min(case.seq, ODD_LENGTHS[1])
        last = max(case.context, *PASTS)  # the new tokens fill that row, and the next has no room for them
        pasts = (*PASTS, last // 2, last, last + 1)
        x, filler = ((PROBE_SCALE * normal((len(pasts), n))).to(probe.x.dtype) for n in (seq, last + seq))
        cached = sensitive_cache(probe.source, x, pasts, filler, nan_beyond=True)
        trials.append(probe.with_input(f"probe with past={','.join(map(str, pasts))}", x, tolerance.PROBE, cached))
    return trials


def odd_cache(source: HFBlock, x: Tensor, case: Case, generator: torch.Generator) -> CacheContents | None:
    if not case.context:
        return None
    batch, seq, width = x.shape
    filler = torch.randn(batch, ODD_CONTEXT + seq + SPARE, width, generator=generator, device=generator.device)
    return sensitive_cache(source, x, [ODD_CONTEXT] * batch, PROBE_SCALE * filler, nan_beyond=True)


def as_in(case: Case, x: Tensor) -> Tensor:
    """For decode, the first tokens as rows of their own."""
    return x[0, :DECODED, None] if decodes(case) else x


def extremes(probe: Trial, case: Case, generator: torch.Generator) -> Trial:
    """Such a softmax magnifies any rounding, so all that is asked is a finite output."""
    source = duplicate(probe.source)
    for step, gain in (("qkv", QKV_GAIN), ("mlp", FC_GAIN)):
        source.get_parameter(family_of(source).parameters[step][0]).mul_(gain)
    x = torch.randn(*SMALL, probe.x.shape[-1], generator=generator, device=generator.device).to(probe.x.dtype)
    x = as_in(case, x)
    base = Trial("", source, x, tolerance.ACTIVATIONS, case, odd_cache(source, x, case, generator))
    return ChangedTrial("probe with huge scores and GELU inputs", base, lambda expected: excused(expected, 0))


def later_tokens_changed(expected: Expected) -> Expected:
    """The earlier tokens keep their answers, and the later ones grow enough for a slight leak to show."""
    first = expected.value.shape[1] // 2
    value = expected.value.clone()
    value[:, first:] *= LATER_GAIN
    residual = value if expected.residual is expected.value else expected.residual
    return excused(replace(expected, value=value, residual=residual), first)


def excused(expected: Expected, first: int) -> Expected:
    """From token `first` on, any finite output is right."""

    def excuse(answer: tolerance.Answer) -> tolerance.Answer:
        unit = answer.unit.clone()
        unit[:, first:] = torch.inf
        return tolerance.Answer(answer.exact, unit)

    value_out = excuse(expected.value_out)
    residual_out = value_out if expected.residual_out is expected.value_out else excuse(expected.residual_out)
    return replace(expected, value_out=value_out, residual_out=residual_out)
