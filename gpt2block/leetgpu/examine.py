"""Puts one problem to an entry."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.leetgpu.challenge import WIDTH
from gpt2block.leetgpu.hearing import Margin
from gpt2block.leetgpu.loading import Solver
from gpt2block.leetgpu.problems import Problem

GUARD_ROWS = 256  # behind the output: more than any tile has
ADDRESSES, ADDRESS_STEP = 2**16, 64  # in floats, which keeps cudaMalloc's alignment


class Examiner:
    """Gives every problem's weights a new address. Then only the trial that reuses one can fail for that."""

    def __init__(self) -> None:
        self._offsets = itertools.cycle(range(0, ADDRESSES * ADDRESS_STEP, ADDRESS_STEP))
        self._arena: Tensor | None = None

    def examine(self, solver: Solver, problem: Problem) -> Margin:
        trial, x, weights = problem.trial, problem.x.clone(), self._place(problem.weights)
        output, guard = x.new_full((trial.tokens + GUARD_ROWS, WIDTH), torch.nan).split([trial.tokens, GUARD_ROWS])
        if trial.reused:
            call(solver, x.neg_(), output, weights.mul_(0.5))
            x.copy_(problem.x)
            weights.copy_(problem.weights)
            output.fill_(torch.nan)
        call(solver, x, output, weights)
        margin = problem.margin(output)
        if not margin.passed and (error := solver.last_error()):
            return replace(margin, where=f"{margin.where}, and CUDA says: {error.decode()}")
        solver.last_error()  # one that did no harm must not be blamed later
        if trial.guarded and not (x.equal(problem.x) and weights.equal(problem.weights)):
            return replace(margin, share=None, where="it writes to x or to weights")
        if trial.guarded and not guard.isnan().all():
            return replace(margin, share=None, where="it writes past the end of output")
        return margin

    def _place(self, weights: Tensor) -> Tensor:
        if self._arena is None:
            self._arena = weights.new_empty(len(weights) + ADDRESSES * ADDRESS_STEP)
        return self._arena.narrow(0, next(self._offsets), len(weights)).copy_(weights)


def call(solver: Solver, x: Tensor, output: Tensor, weights: Tensor) -> None:
    """From an idle device to an idle device, so the entry may use any stream."""
    wait(x)
    with solver.turn():
        solver.solve(x, output, weights, len(x))
    wait(x)


def wait(like: Tensor) -> None:
    if like.is_cuda:
        torch.cuda.synchronize()
