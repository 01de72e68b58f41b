"""One call of a variant's block or span, and everything that can be wrong with it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gpt2block.core.block import Block
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STEPS
from gpt2block.core.kv_cache import KVCache
from gpt2block.core.precision import FP8
from gpt2block.core.spec import AttentionMetadata, ForwardContext, Span, SpanFn, narrowest
from gpt2block.models.blocks import duplicate
from gpt2block.models.from_hf import build_block
from gpt2block.results.job import Variant
from gpt2block.results.run import Check, Diagnosis
from gpt2block.user_kernels import settings
from gpt2block.user_kernels.files import OWN_GRAPHS
from gpt2block.user_kernels.python import MalformedOutput
from gpt2block.verify import tolerance
from gpt2block.verify.guards import guarded, padded, poison_free_memory
from gpt2block.verify.kv_cases import CacheContents, hparams_of
from gpt2block.verify.quantised import source_for
from gpt2block.verify.trials import Trial, decodes

REUSED_OUTPUT = f"a call overwrote the tensor that the call before it returned. {OWN_GRAPHS.removesuffix('.')}"


class Announce(Protocol):
    """`case` is a sentence for the user, should the process end during this step."""

    def __call__(self, text: str, owner: str | None, case: str | None = None, /) -> None: ...


@dataclass(frozen=True)
class Finding:
    steps: tuple[str, ...]
    check: Check | None  # None if the fault makes further calls pointless or unsafe
    fault: str | None
    diagnosis: Diagnosis | None = None


class Runner:
    """A variant built on its own copy of the weights, so that what it overwrites harms no other."""

    def __init__(self, variant: Variant, trial: Trial, announce: Announce) -> None:
        """It can run any trial that has the weights of this one."""
        self._name = variant.name
        self._announce = announce
        self._cache_format = trial.case.cache_of(variant)
        self._remarks: list[str] = []
        self._source = source_for(variant, trial.case.precision, trial.source)
        self._copy = duplicate(self._source)
        self._place = padded if variant.files else torch.empty_like
        for parameter in self._copy.parameters() if variant.files else ():
            parameter.data = padded(parameter)
        announce(f"Building {variant.name}", variant.name)
        self.block = build_block(self._copy, variant, trial.case.matmul, **trial.case.settings)
        if trial.case.context or trial.case.padding:
            self.block.plan.require_metadata(self._cache_format.layout if trial.case.context else None)
        if trial.case.padding and variant.launch == "single" and not decodes(trial.case):  # the block would run a chain
            raise Unsupported("launch=single takes padding only with one new token behind a cache. Use launch=chain.")
        if self._cache_format.page_size and variant.launch == "single":
            raise Unsupported("launch=single takes no paged cache. Use launch=chain, or page_size=0.")
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._caches: dict[torch.Size, KVCache] = {}
        self.last_output: Tensor | None = None  # of the whole block
        self._last_copy: Tensor | None = None

    @contextlib.contextmanager
    def remarking(self, remark: str) -> Iterator[None]:
        """Adds a sentence to whatever stops a call inside: an exception, a crash or a hang."""
        self._remarks.append(remark)
        try:
            yield
        finally:
            self._remarks.pop()

    def whole(self, trial: Trial) -> Finding:
        return self.whole_with_output(trial)[0]

    def whole_with_output(self, trial: Trial) -> tuple[Finding, Tensor | None]:
        finding, output = self._try(trial, STEPS, whole_block(self.block), guard=False)
        earlier, copy = self.last_output, self._last_copy
        if not finding.fault and earlier is not None and copy is not None and not same(earlier, copy):
            finding = Finding(STEPS, finding.check, REUSED_OUTPUT)
        self.last_output = output
        self._last_copy = None if output is None else output.clone()
        return finding, output

    @property
    def parts(self) -> tuple[Span, ...]:
        return narrowest(self.block.plan.spans)

    def spans(self, trial: Trial, only_files: bool = False) -> Iterator[Finding]:
        """Each span alone. A user's has guards behind its tensors, and so gets this call even as a whole block."""
        for span in self.parts:
            if span.from_file or not (only_files or span.steps == STEPS):
                yield self.span(trial, span)[0]

    def span(self, trial: Trial, span: Span, guard: bool = True) -> tuple[Finding, Tensor | None]:
        return self._try(trial, span.steps, span.run, guard=guard and span.from_file)

    def _try(self, trial: Trial, steps: tuple[str, ...], run: SpanFn, guard: bool) -> tuple[Finding, Tensor | None]:
        """Gives the output too, unless it is malformed."""
        self._announce("Computing the float64 reference", None)
        expected = trial.expect(steps)
        value = self._refill("value", expected.value)
        residual = value if expected.residual is expected.value else self._refill("residual", expected.residual)
        cache = self._refill_cache(trial, steps)
        context = context_of(trial, cache)
        poison_free_memory(residual)
        try:
            with self._blamed(), settings.discarding(), guarded() if guard else contextlib.nullcontext() as guards:
                outputs = run(value, residual, context)
        except MalformedOutput as error:
            return Finding(steps, None, str(error)), None
        with self._blamed():  # a build is over, so the usual time limit holds again
            if value.is_cuda:
                torch.cuda.synchronize()
        if guards and (overrun := guards.overrun()):
            return Finding(steps, None, f"{overrun}, in the {trial.name}"), None
        changed_input = restore([(value, expected.value), (residual, expected.residual)])
        changed_weight = restore(zip(self._copy.parameters(), self._source.parameters(), strict=True))
        finding = inspect(outputs, trial, steps, cache)
        if changed_input or changed_weight:
            what = "a weight" if changed_weight else "its input"
            finding = Finding(steps, finding.check, f"the kernel overwrote {what}")
        elif starts_in(context) != trial.starts:
            finding = Finding(steps, finding.check, "the kernel changed start")
        return finding, outputs[0] if finding.check else None

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        remarks = " ".join(self._remarks)
        self._announce(f"Verifying {self._name}", self._name, remarks or None)
        try:
            yield
        except Exception as error:
            if remarks and isinstance(error, Unsupported):
                raise Unsupported(f"{error} {remarks}") from error
            if remarks:
                error.add_note(remarks)
            raise

    def _refill(self, role: str, contents: Tensor) -> Tensor:
        """Inputs of one shape always arrive at one address, which exposes a result remembered by address."""
        rows = contents.flatten(0, 1)
        key = (role, *rows.shape)
        if key not in self._buffers:
            self._buffers[key] = self._place(rows)
        return self._buffers[key].copy_(rows)

    def _refill_cache(self, trial: Trial, steps: tuple[str, ...]) -> KVCache | None:
        if not (cached := trial.cached_for(steps)):
            return None
        if cached.k.shape not in self._caches:
            self._caches[cached.k.shape] = cached.new_cache(self._cache_format)
        return cached.fill(self._caches[cached.k.shape])


def whole_block(block: Block) -> SpanFn:
    """The block as its users call it, in the form of a span."""

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        x = value.view(context.batch, context.seq, -1)
        if (metadata := context.metadata) is None:
            out = block(x).flatten(0, 1)
        else:
            cached = {} if metadata.cache is None else metadata.cache.arguments()
            out = block(x, start=metadata.start, **cached).flatten(0, 1)
        return out, out

    return run


def context_of(trial: Trial, cache: KVCache | None) -> ForwardContext:
    """Copies the trial's padding to the device, so it must come before any capture or timing."""
    x = trial.x
    start = torch.tensor(trial.starts, dtype=torch.int32, device=x.device) if trial.starts else None
    metadata = None if cache is None and start is None else AttentionMetadata(cache, start)
    positions = None
    if trial.cached and cache is None:  # steps before attention are given no cache to count on from
        pasts = torch.tensor(trial.cached.past, dtype=torch.int32, device=x.device)
        positions = pasts[:, None] + torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    return ForwardContext(x.shape[0], x.shape[1], metadata, positions)


def starts_in(context: ForwardContext) -> tuple[int, ...]:
    start = context.metadata.start if context.metadata else None
    return () if start is None else tuple(start.tolist())


def inspect(outputs: tuple[Tensor, Tensor], trial: Trial, steps: tuple[str, ...], cache: KVCache | None) -> Finding:
    """Verifies what `steps` returned for the trial's input, and what they did to `cache`, a copy of its own."""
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
    cached = trial.cached_for(steps)
    full = cached.full_rows if cached else []
    if full and not outputs[0].unflatten(0, trial.x.shape[:2])[full].isnan().all():
        return Finding(steps, None, f"row {full[0]} of the {trial.name} has no room in the cache, and must be NaN")
    pairs = [(excusing(full, trial.padded, got, wanted), wanted) for got, wanted in pairs]
    cache_fault = inspect_cache(cache, cached, trial, steps) if cached and cache else None
    checks = [tolerance.compare(got, wanted, trial.allowed, trial.name) for got, wanted in pairs]
    check = max(checks, key=lambda check: check.share)
    if check.share <= 1:
        return Finding(steps, check, cache_fault)
    worst = checks.index(check)
    step = "proj" if worst else steps[-1]  # the second output is the residual stream
    diagnosis = tolerance.diagnose(
        *pairs[worst], trial.allowed, trial.name, step, hparams_of(trial.source), trial.starts
    )
    return Finding(steps, check, tolerance.explain(check), diagnosis)


def inspect_cache(used: KVCache, cached: CacheContents, trial: Trial, steps: tuple[str, ...]) -> str | None:
    if stray := cached.stray_write(used):
        return f"{stray}, in the {trial.name}"
    qkv = trial.expect(steps[: steps.index("attention")] or ("qkv",)).value_out
    exact = qkv.exact[..., cached.hparams.attention_width :]
    wanted = tolerance.Answer(exact, qkv.unit + FP8.rounding * tolerance.rms(exact) if used.scales else qkv.unit)
    written = excusing(cached.full_rows, trial.padded, cached.written(used), wanted)
    check = tolerance.compare(written, wanted, trial.allowed, trial.name)
    return f"the new keys and values in the cache are wrong: {tolerance.explain(check)}" if check.share > 1 else None


def excusing(rows: list[int], padding: Tensor | None, got: Tensor, wanted: tolerance.Answer) -> Tensor:
    """`got` with the right answer in these rows, and under this `(batch, seq)` mask."""
    if not rows and padding is None:
        return got
    got = got.reshape(wanted.exact.shape).to(torch.float32, copy=True)
    got[rows] = wanted.exact[rows]
    if padding is not None:
        got[padding] = wanted.exact[padding]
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
