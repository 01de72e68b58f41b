"""A batch of calls to time or profile: each has its own copy of the weights and the cache, as a model's layers do."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpt2block.core.block import Block
from gpt2block.core.family import STEPS
from gpt2block.core.spec import ForwardContext, SpanFn
from gpt2block.results import roofline
from gpt2block.results.job import Case, Job, Variant
from gpt2block.results.run import Method
from gpt2block.timing.timers import LAYERS, GraphTimer, HostTimer
from gpt2block.verify.runner import context_of, whole_block
from gpt2block.verify.trials import Trial

SHORT_SPAN_CALLS, SHORT_SPAN_TOKENS = 48, 2048  # spans of a few microseconds need more, to dwarf the graph's launch
MOST_COPIES = 96
L2_FACTOR = 2  # a batch's weights and keys are this many times the L2 cache, so none is there when its turn returns


class CallBatch:
    """Works on its own copies of `value` and `residual`, which are `(batch, seq, features)`."""

    def __init__(
        self,
        functions: Sequence[SpanFn],
        steps: tuple[str, ...],
        trial: Trial,
        value: Tensor,
        residual: Tensor,
        repeats: int = 1,
    ) -> None:
        cached = trial.cached_for(steps)
        self.caches = [cached.new_cache(trial.case.cache) if cached else None for _ in functions]
        contexts = [context_of(value, cache) for cache in self.caches]
        self._calls = list(zip(functions, contexts, strict=True)) * repeats
        self.value = value.flatten(0, 1).clone()
        self._residual = self.value if residual is value else residual.flatten(0, 1).clone()
        self.outputs: list[tuple[Tensor, Tensor]] = []  # of the first and the last call

    def run(self) -> None:
        self.outputs = []
        for index, (run, context) in enumerate(self._calls):
            output = run(self.value, self._residual, context)
            if index in (0, len(self._calls) - 1):
                self.outputs.append(output)
            del output  # so that the next call can reuse its memory, as the next layer of a model would

    def reset(self, trial: Trial) -> None:
        """After this, right outputs and caches can only come from a later run."""
        for value, _ in self.outputs:
            value.fill_(torch.nan)
        for cache in self.caches:
            if cache and trial.cached:
                trial.cached.fill(cache)

    def timer(self, method: Method) -> HostTimer:
        """One that has run once."""
        timer = (GraphTimer if method == "graph" else HostTimer)(self.run, len(self._calls), self.value.device)
        timer.run()
        timer.wait()
        return timer


def block_call(block: Block, case: Case) -> SpanFn:
    return repacking(block, whole_block(block)) if case.repack else whole_block(block)


def repacking(block: Block, run: SpanFn) -> SpanFn:
    """Repacking only launches kernels on the current stream, so a CUDA graph captures it with the call."""

    def call(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        block.refresh()
        return run(value, residual, context)

    return call


def copies(job: Job, steps: tuple[str, ...]) -> int:
    """How many copies of the weights and the cache a batch of these steps goes through."""
    if not job.device:
        return 1
    if not {"qkv", "proj", "mlp"} & set(steps) and not (job.case.context and "attention" in steps):
        return LAYERS
    l2_bytes = torch.cuda.get_device_properties(job.device.ordinal).L2_cache_size
    streamed = roofline.work(steps, job.case, job.model).streamed_bytes
    return min(max(math.ceil(L2_FACTOR * l2_bytes / streamed), LAYERS), MOST_COPIES)


def repeats(job: Job, steps: tuple[str, ...]) -> int:
    """How often a batch goes through its copies."""
    is_short = job.device and steps != STEPS and job.case.batch * job.case.seq <= SHORT_SPAN_TOKENS
    return math.ceil(SHORT_SPAN_CALLS / copies(job, steps)) if is_short else 1


def method_of(job: Job, variant: Variant) -> Method:
    if not job.device:
        return "cpu"
    return "graph" if variant.capturable else "stream"
