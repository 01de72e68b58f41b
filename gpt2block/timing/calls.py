"""A batch of calls to time or profile: each has its own copy of the weights and the cache, as a model's layers do."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpt2block.core.block import Block
from gpt2block.core.family import STEPS
from gpt2block.core.spec import CacheFormat, ForwardContext, SpanFn
from gpt2block.results.copies import L2_FACTOR, copies_for, streamed_bytes
from gpt2block.results.job import Case, Job, Variant
from gpt2block.results.run import Method
from gpt2block.timing.batch import Batch, Call, l2_bytes
from gpt2block.verify.runner import context_of, whole_block
from gpt2block.verify.trials import Trial

SHORT_SPAN_CALLS, SHORT_SPAN_TOKENS = 48, 2048  # spans of a few microseconds need more, to dwarf the graph's launch
FACTORS = (0.25, 1.58)  # uniform between these, a factor has an rms of 1


class CallBatch(Batch):
    """Its inputs are the trial's, with each element times a random factor. So rows and features keep their sizes."""

    def __init__(
        self,
        functions: Sequence[SpanFn],
        steps: tuple[str, ...],
        trial: Trial,
        repeats: int = 1,
        flushes: bool = False,
        cache_format: CacheFormat | None = None,
    ) -> None:
        self.steps = steps
        cached = trial.cached_for(steps)
        caches = [cached.new_cache(cache_format or trial.case.cache_format) if cached else None for _ in functions]
        calls = [with_context(run, context_of(trial, cache)) for run, cache in zip(functions, caches, strict=True)]
        self.caches = caches * repeats  # by call
        inputs = inputs_of(trial, steps)
        super().__init__(calls * repeats, inputs, flushes)
        # The trial's rows come last, so that no window starts behind its first token, which draws most attention.
        rows = len(inputs[0])
        order = torch.arange(rows - len(self.pools[0]), rows, device=self.device) % rows
        self._originals = [tensor[order] for tensor in inputs]

    def draw(self) -> None:
        for pool, original in zip(self.pools, self._originals, strict=True):
            pool.uniform_(*FACTORS, generator=self.generator).mul_(original)

    def reset(self, trial: Trial) -> None:
        """After this, right outputs and caches can only come from a later run."""
        self.poison()
        for cache in self.caches:
            if cache and trial.cached:
                trial.cached.fill(cache)


def inputs_of(trial: Trial, steps: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The rows of the value, and of the residual unless it is the same tensor."""
    if steps[0] == STEPS[0]:  # spares a profiler's run the reference
        return (trial.x.flatten(0, 1),)
    given = trial.expect(steps)
    tensors = (given.value,) if given.residual is given.value else (given.value, given.residual)
    return tuple(tensor.flatten(0, 1) for tensor in tensors)


def with_context(run: SpanFn, context: ForwardContext) -> Call:
    return lambda *inputs: run(inputs[0], inputs[-1], context)


def block_call(block: Block, case: Case) -> SpanFn:
    return repacking(block, whole_block(block)) if case.repack else whole_block(block)


def repacking(block: Block, run: SpanFn) -> SpanFn:
    """Repacking only launches kernels on the current stream, so a CUDA graph captures it with the call."""

    def call(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        block.refresh()
        return run(value, residual, context)

    return call


def copies(job: Job, steps: tuple[str, ...]) -> int:
    """How many copies of the weights and the cache a graph of these steps goes through."""
    return copies_for(job, steps, l2_bytes(job.device.ordinal)) if job.device else 1


def repeats(job: Job, steps: tuple[str, ...]) -> int:
    """How often a graph goes through its copies."""
    is_short = job.device and steps != STEPS and job.case.batch * job.case.seq <= SHORT_SPAN_TOKENS
    return math.ceil(SHORT_SPAN_CALLS / copies(job, steps)) if is_short else 1


def needs_flush(job: Job, steps: tuple[str, ...], count: int) -> bool:
    """Whether `count` copies are too few to drive each other out of the L2 cache."""
    if not job.device:
        return False
    return 0 < count * streamed_bytes(job, steps) < L2_FACTOR * l2_bytes(job.device.ordinal)


def method_of(job: Job, variant: Variant) -> Method:
    if not job.device:
        return "cpu"
    return "graph" if variant.capturable else "stream"
