"""One call of a contender's block or span, and everything that can be wrong with it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpt2block import contract
from gpt2block.block import Block, from_hf
from gpt2block.contract import STEPS, Bounds, Shape, Span
from gpt2block.job import Case, Contender
from gpt2block.models.blocks import HFBlock, duplicate
from gpt2block.own.files import KernelFile
from gpt2block.own.python import MalformedOutput
from gpt2block.plan import narrowest, serving
from gpt2block.result import Check, Diagnosis
from gpt2block.verdict import rule
from gpt2block.verdict.diagnosis import diagnose
from gpt2block.verdict.guards import guarded
from gpt2block.verdict.history import History
from gpt2block.verdict.trials import Trial

# Told what is about to happen, and whose kernels will run: None for the harness's own work.
Announce = Callable[[str, Contender | None], None]


@dataclass(frozen=True)
class Finding:
    steps: tuple[str, ...]
    check: Check | None  # None if the fault makes further calls pointless or unsafe
    fault: str | None
    diagnosis: Diagnosis | None = None


def build(contender: Contender, source: HFBlock, case: Case) -> Block:
    return from_hf(source, causal=case.causal, **contender.options(case.matmul))


class Bench:
    """A contender built on its own copy of the weights, so that what it overwrites harms no other."""

    def __init__(self, contender: Contender, source: HFBlock, case: Case, announce: Announce) -> None:
        self._contender, self._source, self._announce = contender, source, announce
        self._copy = duplicate(source)
        announce(f"Building {contender.name}", contender)
        self.block = build(contender, self._copy, case)
        if case.context:
            self.block._require_bounds()
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._caches: dict[torch.Size, Bounds] = {}
        self.last_output: Tensor | None = None  # of the whole block, if it was right
        self._last_copy: Tensor | None = None

    def whole(self, trial: Trial) -> Finding:
        earlier, copy = self.last_output, self._last_copy
        finding, output = self._try(trial, STEPS, whole_block(self.block))
        self.last_output, self._last_copy = output, None if output is None else output.clone()
        if not finding.fault and earlier is not None and copy is not None and not same(earlier, copy):
            return Finding(STEPS, finding.check, "a call overwrote the tensor that the call before it returned")
        return finding

    def spans(self, trial: Trial, only_files: bool = False) -> Iterator[Finding]:
        """Each span alone. A user's has guards behind its tensors, and so gets this call even as a whole block."""
        for span in narrowest(spans_for(self.block, trial)):
            is_file = isinstance(span.name, KernelFile)
            if is_file or not (only_files or span.steps == STEPS):
                yield self._try(trial, span.steps, span.run, guard=is_file)[0]

    def _try(
        self, trial: Trial, steps: tuple[str, ...], run: contract.Run, guard: bool = False
    ) -> tuple[Finding, Tensor | None]:
        """Gives the output too, if it is right."""
        self._announce("Computing the float64 reference", None)
        expected = trial.expect(steps)
        value = self._refill("value", expected.value)
        residual = value if expected.residual is expected.value else self._refill("residual", expected.residual)
        bounds = None
        if history := trial.history_for(steps):
            bounds = self._caches[history.k.shape] = history.bounds(reuse=self._caches.get(history.k.shape))
            run = within(run, bounds)
        poison_free_memory(residual)
        doing = f"Verifying {self._contender.name}"
        self._announce(doing, self._contender)
        try:
            with guarded() if guard else contextlib.nullcontext() as guards:
                outputs = run(value, residual, Shape(*trial.x.shape[:2]))
        except MalformedOutput as error:
            return Finding(steps, None, str(error)), None
        self._announce(doing, self._contender)  # any build is over, so what remains has the usual time limit
        if value.is_cuda:
            torch.cuda.synchronize()
        if guards and (overrun := guards.overrun()):
            return Finding(steps, None, f"{overrun}, in the {trial.name}"), None
        weights = zip(self._copy.parameters(), self._source.parameters(), strict=True)
        overwritten = {
            "its input": restore([(value, expected.value), (residual, expected.residual)]),
            "a weight": restore(weights),
        }
        finding = inspect(outputs, trial, steps, bounds)
        for what, changed in overwritten.items():
            if changed:
                finding = replace(finding, fault=f"the kernel overwrote {what}", diagnosis=None)
        return finding, None if finding.fault else outputs[0]

    def _refill(self, role: str, contents: Tensor) -> Tensor:
        """Inputs of one shape always arrive at one address, which exposes a result remembered by address."""
        rows = contents.flatten(0, 1)
        key = (role, *rows.shape)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(rows)
        return self._buffers[key].copy_(rows)


def whole_block(block: Block) -> contract.Run:
    """The block as its users call it, in the form of a span."""

    def run(value: Tensor, residual: Tensor, shape: Shape, bounds: Bounds | None = None) -> tuple[Tensor, Tensor]:
        x = value.view(*shape, -1)
        out = (block(x) if bounds is None else block(x, kv=bounds.kv, past=bounds.past)).flatten(0, 1)
        return out, out

    return run


def within(run: contract.Run, bounds: Bounds) -> contract.Run:
    return lambda value, residual, shape: run(value, residual, shape, bounds)


def spans_for(block: Block, trial: Trial) -> tuple[Span, ...]:
    """The block's spans as they run the trial."""
    history = trial.history
    return serving(block._spans, Shape(*trial.x.shape[:2]), Bounds((history.k, history.v)) if history else None)


def inspect(
    outputs: tuple[Tensor, Tensor], trial: Trial, steps: tuple[str, ...], bounds: Bounds | None = None
) -> Finding:
    """Judges what `steps` returned for the trial's input, and what they did to `bounds`, a copy of its cache."""
    expected = trial.expect(steps)
    pairs = [(outputs[0], expected.value_out)]
    if outputs[1] is not outputs[0] or expected.residual_out is not expected.value_out:
        pairs.append((outputs[1], expected.residual_out))
    for got, wanted in pairs:
        if type(got) is not Tensor:
            return Finding(steps, None, f"the output is a {type(got).__name__}, and must be a plain Tensor")
        needed = (tuple(wanted.exact.flatten(0, 1).shape), trial.x.dtype, trial.x.device)
        if (found := (tuple(got.shape), got.dtype, got.device)) != needed:
            return Finding(steps, None, "the output is {} {} on {}, and must be {} {} on {}".format(*found, *needed))
    history = trial.history_for(steps)
    if history and (full := history.full_rows):
        if not outputs[0].unflatten(0, trial.x.shape[:2])[full].isnan().all():
            return Finding(steps, None, f"row {full[0]} of the {trial.name} has no room in the cache, and must be NaN")
        pairs = [(excusing(full, got, wanted), wanted) for got, wanted in pairs]
    cache_fault = inspect_cache(bounds, history, trial, steps) if history and bounds else None
    checks = [rule.compare(got, wanted, trial.allowance, trial.name) for got, wanted in pairs]
    check = max(checks, key=lambda check: check.share)
    if check.share <= 1:
        return Finding(steps, check, cache_fault)
    worst = checks.index(check)
    step = "proj" if worst else steps[-1]  # the second output is the residual stream
    diagnosis = diagnose(*pairs[worst], trial.allowance, trial.name, step, trial.source.attn.num_heads)
    return Finding(steps, check, rule.explain(check), diagnosis)


def inspect_cache(used: Bounds, history: History, trial: Trial, steps: tuple[str, ...]) -> str | None:
    if stray := history.stray_write(used):
        return f"{stray}, in the {trial.name}"
    qkv = trial.expect(steps[: steps.index("attention")] or ("qkv",)).value_out
    wanted = rule.Answer(qkv.exact[..., trial.x.shape[2] :], qkv.unit)
    written = excusing(history.full_rows, history.written(used), wanted)
    check = rule.compare(written, wanted, trial.allowance, trial.name)
    return f"the new keys and values in the cache are wrong: {rule.explain(check)}" if check.share > 1 else None


def excusing(rows: list[int], got: Tensor, wanted: rule.Answer) -> Tensor:
    """`got` with the right answer in these rows."""
    got = got.reshape(wanted.exact.shape).to(torch.float32, copy=True)
    got[rows] = wanted.exact[rows]
    return got


def same(first: Tensor, second: Tensor) -> bool:
    """A row without room in its cache is rightly NaN."""
    return torch.equal(first.nan_to_num(), second.nan_to_num())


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
