"""Tries one contender: the whole block, and each span alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpt2block import contract
from gpt2block.block import Block, from_hf
from gpt2block.contract import STAGE_OF, STEPS, Shape
from gpt2block.job import Case, Contender
from gpt2block.models.blocks import HFBlock, duplicate
from gpt2block.plan import narrowest
from gpt2block.result import Check, Run, SpanResult
from gpt2block.verdict import rule
from gpt2block.verdict.trials import Expected, Trial, Trials

# Told what is about to happen, and whose kernels will run: None for the harness's own work.
Announce = Callable[[str, Contender | None], None]


@dataclass(frozen=True)
class Finding:
    steps: tuple[str, ...]
    check: Check | None
    fault: str | None


def build(contender: Contender, source: HFBlock, case: Case) -> Block:
    options: dict[str, Any] = {"launch": contender.launch, "params": contender.params, **contender.swaps}
    return from_hf(source, contender.impl, causal=case.causal, matmul=case.matmul, **options)


def judge(contender: Contender, trials: Trials, case: Case, announce: Announce) -> Run:
    announce(f"Building {contender.name}", contender)
    real, probe = (Bench(contender, trial.source, case, announce) for trial in (trials.activations, trials.probes[0]))
    findings = [real.whole(trials.activations), real.whole(trials.refill), *real.spans(trials.activations)]
    for trial in trials.probes:
        findings += [probe.whole(trial), *probe.spans(trial)]

    spans = tuple(
        SpanResult(span.steps, span.name, closest(findings, span.steps)) for span in narrowest(real.block._spans)
    )
    check, stages = closest(findings, STEPS), real.block.stages
    faults = [finding for finding in findings if finding.fault]
    if not faults:
        return Run(contender.name, "pass", stages=stages, check=check, spans=spans)
    first = min(faults, key=lambda finding: (finding.steps == STEPS, STEPS.index(finding.steps[0])))
    stage = stage_name(first.steps)
    return Run(contender.name, "fail", f"In {stage or 'the block'}, {first.fault}.", stage, stages, check, spans)


def stage_name(steps: tuple[str, ...]) -> str | None:
    return None if steps == STEPS else "+".join(dict.fromkeys(STAGE_OF[step] for step in steps))


def closest(findings: Iterable[Finding], steps: tuple[str, ...]) -> Check | None:
    checks = [finding.check for finding in findings if finding.steps == steps and finding.check]
    return max(checks, key=lambda check: check.share, default=None)


class Bench:
    """A contender built on its own copy of the weights, so that what it overwrites harms no other."""

    def __init__(self, contender: Contender, source: HFBlock, case: Case, announce: Announce) -> None:
        self._contender, self._source, self._announce = contender, source, announce
        self._copy = duplicate(source)
        self.block = build(contender, self._copy, case)
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._last_output: tuple[Tensor, Tensor] | None = None  # and a copy of it

    def whole(self, trial: Trial) -> Finding:
        earlier = self._last_output
        finding, output = self._try(trial, STEPS, whole_block(self.block))
        self._last_output = None if finding.fault else (output, output.clone())
        if earlier and not finding.fault and not torch.equal(*earlier):
            return Finding(STEPS, finding.check, "a call overwrote the tensor that the call before it returned")
        return finding

    def spans(self, trial: Trial) -> list[Finding]:
        return [
            self._try(trial, span.steps, span.run)[0] for span in narrowest(self.block._spans) if span.steps != STEPS
        ]

    def _try(self, trial: Trial, steps: tuple[str, ...], run: contract.Run) -> tuple[Finding, Tensor]:
        self._announce("Computing the float64 reference", None)
        expected = trial.expect(steps)
        value = self._refill("value", expected.value)
        residual = value if expected.residual is expected.value else self._refill("residual", expected.residual)
        poison_free_memory(residual)
        doing = f"Verifying {self._contender.name}"
        self._announce(doing, self._contender)
        outputs = run(value, residual, Shape(*trial.x.shape[:2]))
        self._announce(doing, self._contender)  # any build is over, so what remains has the usual time limit
        if value.is_cuda:
            torch.cuda.synchronize()
        weights = zip(self._copy.parameters(), self._source.parameters(), strict=True)
        overwritten = {
            "its input": restore([(value, expected.value), (residual, expected.residual)]),
            "a weight": restore(weights),
        }
        finding = inspect(outputs, trial, steps)
        for what, changed in overwritten.items():
            if changed:
                finding = Finding(steps, finding.check, f"the kernel overwrote {what}")
        return finding, outputs[0]

    def _refill(self, role: str, contents: Tensor) -> Tensor:
        """Inputs of one shape always arrive at one address, which exposes a result remembered by address."""
        rows = contents.flatten(0, 1)
        key = (role, *rows.shape)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(rows)
        return self._buffers[key].copy_(rows)


def whole_block(block: Block) -> contract.Run:
    """The block as its users call it, in the form of a span."""

    def run(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        out = block(value.view(*shape, -1)).flatten(0, 1)
        return out, out

    return run


def inspect(outputs: tuple[Tensor, Tensor], trial: Trial, steps: tuple[str, ...]) -> Finding:
    """Judges what `steps` returned for the trial's input."""
    expected: Expected = trial.expect(steps)
    pairs = [(outputs[0], expected.value_out)]
    if outputs[1] is not outputs[0] or expected.residual_out is not expected.value_out:
        pairs.append((outputs[1], expected.residual_out))
    for got, wanted in pairs:
        if type(got) is not Tensor:
            return Finding(steps, None, f"the output is a {type(got).__name__}, and must be a plain Tensor")
        needed = (tuple(wanted.exact.flatten(0, 1).shape), trial.x.dtype, trial.x.device)
        if (found := (tuple(got.shape), got.dtype, got.device)) != needed:
            return Finding(steps, None, "the output is {} {} on {}, and must be {} {} on {}".format(*found, *needed))
    checks = [rule.compare(got, wanted, trial.allowance, trial.name) for got, wanted in pairs]
    check = max(checks, key=lambda check: check.share)
    return Finding(steps, check, rule.explain(check) if check.share > 1 else None)


def restore(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Makes each first tensor equal to its second again, and tells whether any differed."""
    changed = False
    for used, original in pairs:
        if not torch.equal(used, original.view_as(used)):
            used.copy_(original.view_as(used))
            changed = True
    return changed


def poison_free_memory(residual: Tensor) -> None:
    """Leaves NaN where the next outputs will be allocated, in place of what may be someone's right answer."""
    rows, width = residual.shape
    held = [residual.new_full((rows, widths * width), torch.nan) for widths in (1, 1, 1, 1, 1, 1, 3, 3, 4)]
    del held
