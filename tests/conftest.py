import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch

from gpt2block.core import registry
from gpt2block.core.precision import find_precision
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.impls import eager
from gpt2block.results.job import Case, Job, Model, Variant
from gpt2block.tasks.common.jobs import peak_of
from gpt2block.user_kernels.load import load
from gpt2block.worker import devices
from gpt2block.worker.benchmark import BenchmarkRequest
from gpt2block.worker.messages import Stopped
from gpt2block.worker.session import serve
from tests.blackwell import on_hopper


def pytest_runtest_setup(item):
    hopper = item.get_closest_marker("hopper")
    if (hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")


def pytest_runtest_teardown():
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()  # parallel test processes share the card


@pytest.fixture(autouse=True)
def tcgen05_model(request):
    if request.node.get_closest_marker("tcgen05_model"):
        on_hopper.register(request.getfixturevalue("monkeypatch"), on_hopper.every_implementation())


@pytest.fixture
def make_job():
    """Makes small jobs. Each variant is a `Variant` or the name of an implementation."""

    def make(*variants, dtype="fp32", matmul=None, batch=1, seq=24, causal=True, gpu=False, **changes):
        device = devices.visible()[0] if gpu else None
        job = Job(
            variants=tuple(Variant(v, v) if isinstance(v, str) else v for v in variants),
            case=Case(batch, seq, causal, dtype, matmul or dtype),
            model=Model("random", GPT2Architecture(128, 2)),
            device=device,
            peak=peak_of(device, find_precision(dtype, matmul)) if device else None,
            timed=False,
            seed=0,
            timeout=60,
        )
        return replace(job, **changes)

    return make


@pytest.fixture
def serve_here():
    """Serves a request in this process, which is quicker than starting a worker, and gives it back."""

    def run(request):
        messages = []
        serve(request, messages.append)
        assert messages[-1] == Stopped()
        return request

    return run


@pytest.fixture
def run_here(serve_here):
    """Runs a job in this process, and gives its runs by name."""
    return lambda job: serve_here(BenchmarkRequest(job)).runs


@pytest.fixture
def own_kernels(monkeypatch):
    """Adds stage functions to `impls/` as the module `own`, with `eager` for the other stages."""

    def register(**functions):
        module = ModuleType(f"{registry.PACKAGE}.own")
        vars(module).update(functions, FALLBACK=eager)
        names = registry.names()
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(registry, "names", lambda: [*names, "own"])
        load.cache_clear()

    yield register
    load.cache_clear()
