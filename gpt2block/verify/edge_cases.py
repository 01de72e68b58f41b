"""What `task=verify` tries beyond the case's own shape."""

from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.families import family_of
from gpt2block.models.blocks import duplicate
from gpt2block.results.job import Case
from gpt2block.verify import tolerance
from gpt2block.verify.kv_cases import sensitive_cache
from gpt2block.verify.trials import ODD_LENGTHS, Expected, Sampler, Trial, decodes

SHAPES = ((3, 1), (3, 15), (1, 127), (1, 129))  # around the edges of tiles
GPU_SHAPES = ((1, 1023),)  # too slow for Triton's interpreter
SMALL = (2, 33)
DECODED = 11  # rows of one token, in place of SMALL
PASTS = (0, 1, 63, 64)  # around the edge of a tile of keys
OUTLIER, SHIFT = 3000, 10  # as in GPT-2's first token, and a row's mean in deviations
LATER_GAIN = -8
QKV_GAIN, FC_GAIN = 4, 16  # for scores past ±100 and GELU inputs past ±60


def on_probe(probe: Trial, sampler: Sampler) -> list[Trial]:
    """Trials that share the probe's weights."""
    case = probe.case
    shapes = SHAPES + GPU_SHAPES if probe.x.is_cuda else SHAPES
    trials = [sampler.trial(probe, f"probe at seq={seq}", sampler.hidden(batch, seq)) for batch, seq in shapes]
    x = sampler.normal(*SMALL)
    x[:, ::8, x.shape[-1] // 2] = OUTLIER
    x[:, 1::8] = 0
    x[:, 2::8] += SHIFT
    outliers = sampler.trial(probe, "input with outliers", as_in(case, x).to(probe.x.dtype))
    trials.append(replace(outliers, allowed=tolerance.ACTIVATIONS))
    if case.causal:
        unchanged = sampler.trial(probe, "probe with later tokens changed", sampler.hidden(*SMALL))
        trials.append(replace(unchanged, change=later_tokens_changed))
    if case.context:
        seq = min(case.seq, ODD_LENGTHS[1])
        last = max(case.context, *PASTS)  # the new tokens fill that row, and the next has no room for them
        pasts = (*PASTS, last // 2, last, last + 1)
        x = sampler.hidden(len(pasts), seq)
        cached = sensitive_cache(probe.source, x, pasts, sampler.hidden(len(pasts), last + seq), nan_beyond=True)
        trials.append(replace(probe, name=f"probe with past={','.join(map(str, pasts))}", x=x, cached=cached))
    return trials


def as_in(case: Case, x: Tensor) -> Tensor:
    """For decode, the first tokens as rows of their own."""
    return x[0, :DECODED, None] if decodes(case) else x


def extremes(probe: Trial, sampler: Sampler) -> Trial:
    """Such a softmax magnifies any rounding, so all that is asked is a finite output."""
    source = duplicate(probe.source)
    for step, gain in (("qkv", QKV_GAIN), ("mlp", FC_GAIN)):
        source.get_parameter(family_of(source).parameters[step][0]).mul_(gain)
    x = as_in(probe.case, sampler.normal(*SMALL)).to(probe.x.dtype)
    name = "probe with huge scores and GELU inputs"
    return Trial(name, source, x, tolerance.ACTIVATIONS, probe.case, sampler.cache(source, x), change=excused)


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
