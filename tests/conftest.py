import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch

from gpt2block import cards, catalog
from gpt2block.cli.hardware import peak_of
from gpt2block.job import Architecture, Case, Contender, Job, Model
from gpt2block.worker.contest import contest
from gpt2block.worker.messages import Finished, Settled


def pytest_runtest_setup(item):
    hopper = item.get_closest_marker("hopper")
    if (hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")


def pytest_runtest_teardown():
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()  # parallel test processes share the card


@pytest.fixture
def make_job():
    """Makes small jobs. Each contender is a `Contender` or the name of an implementation."""

    def make(*contenders, dtype="fp32", matmul=None, batch=1, seq=24, causal=True, gpu=False, **changes):
        entered = tuple(Contender(c, c) if isinstance(c, str) else c for c in contenders)
        case, model = Case(batch, seq, causal, dtype, matmul or dtype), Model("random", Architecture(128, 2))
        card = cards.visible()[0] if gpu else None
        peak = peak_of(card, case.matmul) if card else None
        return replace(Job(entered, case, model, card, peak, timed=False, seed=0, timeout=60), **changes)

    return make


@pytest.fixture
def run_here():
    """Runs a job in this process, which is quicker than starting a worker, and gives its runs by name."""

    def run(job):
        messages = []
        contest(job, messages.append)
        assert messages[-1] == Finished()
        return {message.run.name: message.run for message in messages if isinstance(message, Settled)}

    return run


@pytest.fixture
def own_kernels(monkeypatch):
    """Registers stage functions as the implementation `own`, with `eager` for the other stages."""

    def register(**functions):
        module = ModuleType(f"{catalog.PACKAGE}.own")
        vars(module).update(functions, FALLBACK="eager")
        names = catalog.names()
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(catalog, "names", lambda: [*names, "own"])

    return register
