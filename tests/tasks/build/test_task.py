from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpt2block import catalog
from gpt2block.build import task
from gpt2block.build.binaries import cuda_kernels, triton_kernel
from gpt2block.build.report import Report
from gpt2block.build.survey import survey
from gpt2block.contract import Shape, Spec
from gpt2block.native import nvcc

FAULTY = nvcc.Unit(Path(__file__).with_name("faulty.cu"), 90)
A100 = Spec(768, 12, 3072, 1e-5, 0.125, True, "bf16", "bf16", 80)
H100 = replace(A100, arch=90)


@pytest.fixture(scope="module")
def faulty():
    return {kernel.name: kernel for kernel in cuda_kernels(*nvcc.compile_all([FAULTY]))}


@pytest.fixture
def add_impl(monkeypatch):
    def add(name, **hooks):
        load = catalog.load
        monkeypatch.setattr(catalog, "load", lambda asked: SimpleNamespace(**hooks) if asked == name else load(asked))

    return add


def run(impl, spec, **swaps):
    return task.run(impl, swaps, spec, batch=1, seq=1024)


def test_shared_memory_is_static_plus_what_the_launch_asks_for(faulty):
    assert (faulty["modest"].static_shared, faulty["modest"].dynamic_shared) == (1024, 512)
    assert faulty["greedy<1>"].shared == 232448
    assert faulty["spilling"].dynamic_shared is None


def test_the_instruction_and_registers_are_each_kernels_own(faulty):
    assert [faulty[name].instruction for name in ("modest", "greedy<1>", "impatient")] == ["FFMA", "none", "wgmma"]
    assert 0 < faulty["modest"].registers < faulty["spilling"].registers <= 64


@pytest.mark.parametrize(
    ("name", "fault"),
    [("modest", None), ("greedy<1>", None), ("greedy<2>", "232,449"), ("spilling", "spills"), ("impatient", "serial")],
)
def test_faults(faulty, name, fault):
    found = Report(H100, (), ()).faults_of(faulty[name])
    assert [fault in text for text in found] == ([True] if fault else [])


def test_a_spilling_triton_kernel_is_seen():
    @triton.jit
    def shift(x, SIZE: tl.constexpr):
        row = tl.load(x + tl.arange(0, SIZE))
        tl.store(x + tl.arange(0, SIZE), row - tl.max(row))

    def compiled(size):
        source = ASTSource(shift, {"x": "*fp32", "SIZE": "constexpr"}, {"SIZE": size})
        return triton_kernel(triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 1}))

    assert compiled(32 * 512).spilled > 0
    assert compiled(32).spilled == 0


def test_a_fault_exits_1_and_names_stay_text(add_impl, capsys):
    add_impl("[bold]", qkv=None, units=lambda stage, spec: [FAULTY])
    assert run("eager", H100, qkv="[bold]") == 1
    assert "Fault: [bold]'s spilling spills" in capsys.readouterr().out


def test_a_swap_builds_only_the_swapped_stage(capsys):
    assert run("eager", A100, attention="cuda_mma") == 0
    out = capsys.readouterr().out
    assert "sm_80" in out and "mma_attention<" in out and "mma.sync" in out and "gemm" not in out


def test_a_kernel_that_two_stages_launch_has_one_row():
    rows = survey("cuda_mma", {}, A100, Shape(1, 1024)).rows
    assert {row.stages for row in rows if "BiasResidual" in row.kernel.name} == {("proj", "mlp")}


def test_a_fusing_module_brings_its_fallback_for_stages_it_lacks_or_a_swap_cuts(add_impl):
    add_impl("fusing", FALLBACK="cuda_mma", units=lambda stage, spec: [FAULTY] if stage != "attention" else [])

    def fallen_back(**swaps):
        rows = survey("fusing", swaps, A100, Shape(1, 1024)).rows
        return {stage for row in rows if row.impl == "cuda_mma" for stage in row.stages}

    assert fallen_back() == {"attention"}
    assert fallen_back(mlp="eager") == {"layernorm", "qkv", "attention", "proj"}


def test_a_tuned_tile_is_held_to_the_cards_shared_memory(capsys):
    spec = replace(A100, arch=86, params={"qkv": {"block_m": 64, "block_n": 64, "block_k": 64, "stages": 7}})
    assert run("eager", spec, qkv="cuda_mma") == 1
    assert "needs 114,688 bytes of shared memory, and sm_86 allows 101,376" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (replace(A100, arch=None), "task=build gpu=h100"),
        (replace(A100, arch=75), "Not covered by cuda_mma (qkv): cuda_mma needs an NVIDIA GPU from sm_80 up"),
        (replace(A100, params={"qkv": {"blok_m": 64}}), "params.qkv.blok_m is not a tunable"),
        (replace(A100, params={"qkv": {"stages": 1}}), "The pipeline needs stages=2 or more"),
    ],
)
def test_what_cannot_be_built_exits_2_with_the_reason(spec, message, capsys):
    assert run("eager", spec, qkv="cuda_mma") == 2
    assert message in "".join(capsys.readouterr())


def test_an_implementation_without_kernels_says_so(capsys):
    assert run("eager", A100) == 0
    assert "Nothing to build" in capsys.readouterr().out
