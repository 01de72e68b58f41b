"""Compiles every CUDA source with the oldest nvcc that is supported. `.ci/run` installs it in OLDEST_CUDA_HOME."""

import ctypes
import os
from pathlib import Path

import pytest

from gpt2block.core import registry
from gpt2block.core.arch import OLDEST_CUDA
from gpt2block.core.family import BLOCK, STAGES
from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.impls import ladder
from gpt2block.impls.ladder.rungs import RUNGS
from gpt2block.native import nvcc, toolchain, tools
from gpt2block.native.library import defines
from gpt2block.tasks.build.survey import survey
from gpt2block.tasks.leetgpu import challenge, export
from gpt2block.user_kernels.starters import paged_starter, starter
from tests.tasks.build_task.specs import gpt2, prefill, qwen

HOME = os.environ.get("OLDEST_CUDA_HOME")
BF16 = defines(find_precision("bf16"))
ONE_REGISTER = 4  # bytes. This nvcc spills that much in the decode kernel
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HOME, reason="needs CUDA 12.6 in OLDEST_CUDA_HOME")]


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    """In place of the empty cache of the other tests here: the usual one, whose keys hold nvcc's version."""
    monkeypatch.setenv("CUDA_HOME", HOME)
    assert toolchain.release(tools.find("nvcc")) == OLDEST_CUDA


@pytest.mark.parametrize(
    ("impl", "spec"),
    [
        ("fused", gpt2(90)),
        ("cuda", gpt2(90)),
        ("cuda", gpt2(80, "fp16")),
        ("cuda", gpt2(75, "fp32")),
        ("fused", qwen(90)),
    ],
)
def test_the_kernels_compile_fit_and_keep_their_wgmma_asynchronous(impl, spec):
    report = survey(impl, {}, spec, prefill(spec))
    assert report.rows and not report.not_covered
    for _, _, kernel in report.rows:
        assert not kernel.serialised and kernel.shared <= report.shared_limit, kernel
        assert kernel.spilled <= (ONE_REGISTER if kernel.name == "decode_block" else 0), kernel


def test_the_paged_kernels_and_their_starter_compile(tmp_path):
    (file := tmp_path / "mine.cu").write_text(paged_starter("cuda"), encoding="utf-8")
    objects = nvcc.compile_all([*registry.load("cuda").paged_units(qwen(90), "fp8"), CudaUnit(file, 90, BF16)])
    assert all("paged" in nvcc.report(compiled) for compiled in objects)


def test_the_int4_kernels_compile():
    (compiled,) = nvcc.compile_all(registry.load("cuda").cuda_units("proj", gpt2(90, "fp16-int4")))
    assert "MixedInputGemm" in nvcc.report(compiled)


def test_the_rungs_compile():
    sources = [Path(ladder.__file__).parent / rung.source for rung in RUNGS if rung.source]
    objects = nvcc.compile_all([CudaUnit(source, 90, BF16) for source in sources])
    assert all("Compiling entry function" in nvcc.report(compiled) for compiled in objects)


@pytest.mark.parametrize("key", [*STAGES, BLOCK])
def test_a_starter_links_and_loads(key, tmp_path):
    (file := tmp_path / "mine.cu").write_text(starter(key, "cuda"), encoding="utf-8")
    assert hasattr(ctypes.CDLL(str(nvcc.build([CudaUnit(file, 90, BF16)]))), key)


def test_llamas_starter_links_and_loads(tmp_path):
    (file := tmp_path / "mine.cu").write_text(starter(BLOCK, "cuda", "llama"), encoding="utf-8")
    assert hasattr(ctypes.CDLL(str(nvcc.build([CudaUnit(file, 90, BF16)]))), "llama_block")


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_entries_for_leetgpu_link_and_load(target, tmp_path):
    ours, _ = export.write(tmp_path)
    for entry in (ours, challenge.STARTERS / "cuda.cu"):
        assert hasattr(ctypes.CDLL(str(challenge.build(entry, target))), "solve")
