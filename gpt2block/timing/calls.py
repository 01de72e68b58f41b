"""What a timed or profiled call does besides running a span: it may have a cache, or repack the weights first."""

from collections.abc import Sequence

from torch import Tensor

from gpt2block.block import Block
from gpt2block.contract import Bounds, Run, Shape
from gpt2block.job import Case
from gpt2block.verdict.bench import whole_block, within
from gpt2block.verdict.trials import Trial


def block_call(block: Block, case: Case) -> Run:
    return repacking(block, whole_block(block)) if case.repack else whole_block(block)


def repacking(block: Block, run: Run) -> Run:
    """Repacking only launches kernels on the current stream, so a CUDA graph captures it with the call."""

    def call(value: Tensor, residual: Tensor, shape: Shape, *bounds: Bounds) -> tuple[Tensor, Tensor]:
        block.refresh()
        return run(value, residual, shape, *bounds)

    return call


def with_caches(runs: Sequence[Run], trial: Trial, steps: tuple[str, ...]) -> tuple[list[Run], list[Bounds]]:
    """Each run on its own copy of the trial's cache, if these steps use one. Every call writes the same positions."""
    if not (history := trial.history_for(steps)):
        return list(runs), []
    caches = [history.bounds() for _ in runs]
    return [within(run, bounds) for run, bounds in zip(runs, caches, strict=True)], caches
