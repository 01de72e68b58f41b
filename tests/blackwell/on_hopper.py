"""The Blackwell kernels over the software model of tcgen05, as implementations that only the tests can name.

`cuda_late` and `fused_late` do the asynchronous work as late as allowed, and `cuda_early` and `fused_early` as early.
"""

import functools
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from gpt2block.core import registry
from gpt2block.impls import cuda, fused
from gpt2block.impls._architectures import BLACKWELL
from gpt2block.impls._llama import cuda as llama_cuda
from gpt2block.impls._llama import fused as llama_fused
from gpt2block.native import nvcc

MODEL = Path(__file__).with_name("model") / "tensor_core.cuh"
# Each schedule is built in one type, since a build takes a minute.
DTYPES = {"late": "bf16", "early": "fp16"}


def kernels(schedule, folder=BLACKWELL.folder, check_first=False):
    version = nvcc.digest(file.read_bytes() for file in sorted(MODEL.parent.iterdir()))  # for the build cache
    macros = f'GPT2_TCGEN05_MODEL="{MODEL}"', f"GPT2_TCGEN05_LATE={int(schedule == 'late')}", f"MODEL_{version}=1"
    return replace(BLACKWELL, folder=folder, archs=(90,), macros=macros, check_first=check_first)


def implementations(suffix, built_from):
    staged = cuda.make(f"cuda_{suffix}", built_from)
    return staged, fused.make(f"fused_{suffix}", staged, built_from)


@functools.cache
def every_implementation():
    return [impl for schedule in DTYPES for impl in implementations(schedule, kernels(schedule))]


@functools.cache
def llama_ports():
    staged = llama_cuda.make("cuda_late", kernels("late"))
    return SimpleNamespace(cuda_late=staged, fused_late=llama_fused.make("fused_late", staged, kernels("late")))


def register(monkeypatch, impls):
    monkeypatch.setitem(sys.modules, f"{registry.PACKAGE}._llama.late", llama_ports())
    for name in vars(llama_ports()):
        monkeypatch.setitem(registry.PORTS["llama"], name, f"late.{name}")
    for impl in impls:
        monkeypatch.setitem(registry.IMPLS, impl.name, registry.Registration("on a model of tcgen05", backend=True))
        monkeypatch.setitem(sys.modules, f"{registry.PACKAGE}.{impl.name}", SimpleNamespace(IMPL=impl))
