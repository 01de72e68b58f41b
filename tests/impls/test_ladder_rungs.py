"""The rungs as implementations, as far as that shows without a GPU."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import gpt2block
from gpt2block.core import registry
from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import STAGES
from gpt2block.core.impl import CudaUnit
from gpt2block.core.planner import owner
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.families import gpt2
from gpt2block.impls import ladder
from gpt2block.impls.ladder.rungs import RUNGS
from gpt2block.native import nvcc, sass, tools
from gpt2block.native.library import defines
from tests.impls.reference import hf_block


def on_h100(dtype="bf16", matmul=None, **sizes):
    hparams = gpt2.GPT2Architecture(**sizes).hparams
    return Spec(**vars(hparams), family=gpt2.FAMILY, precision=find_precision(dtype, matmul), causal=True, arch=90)


FOLDER = Path(ladder.__file__).resolve().parent
H100, FP32 = on_h100(), on_h100("fp32")
NO_PDL = "GPT2_DEPENDENT_LAUNCH=0"
OWN = [rung for rung in RUNGS if rung.source]


def each(rungs):
    return pytest.mark.parametrize("rung", rungs, ids=lambda rung: f"{rung.name}-{rung.stages[0]}")


def compiler_says(unit, *options):
    return tools.output_of("nvcc", *options, *nvcc.flags_of(unit), f"-I{nvcc.INCLUDE}", unit.source)


def test_naming_a_rung_and_planning_the_task_do_not_import_pytorch():
    code = (
        "import sys, gpt2block.tasks.ladder; from gpt2block.core import registry;"
        "registry.require('qkv', 'ladder.naive'); registry.group('ladder').starter('naive', 'qkv');"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_misspelt_rung_gets_a_hint():
    with pytest.raises(UsageError, match=r"Did you mean qkv=ladder\.naive"):
        gpt2block.from_hf(hf_block(128, 2), "eager", qkv="ladder.niave")


def test_the_group_is_not_an_implementation():
    with pytest.raises(UsageError, match=r"as in qkv=ladder\.naive"):
        gpt2block.from_hf(hf_block(128, 2), "eager", qkv="ladder")
    assert not [name for name in registry.names() if name.startswith("ladder")]  # so task=build alone builds no rung


@each(RUNGS)
def test_a_rung_covers_every_gpt2_and_names_what_runs(rung):
    runs = rung.impl or f"ladder.{rung.name}"
    for width in (768, 1024, 1280, 1600):
        for dtype in rung.dtypes:
            spec = on_h100(dtype, n_embd=width, n_head=width // 64)
            assert {owner(ladder.load(rung.name), stage, spec).name for stage in rung.stages} == {runs}


@pytest.mark.parametrize(
    ("name", "stage", "spec", "words"),
    [
        ("naive", "attention", H100, "ladder.naive is not a rung of attention. Choose from ladder.scores, "),
        ("naive", "qkv", replace(FP32, arch=None), "this is a CPU"),
        ("naive", "qkv", on_h100("fp32", "tf32"), "Use matmul=fp32"),
        ("vectors", "mlp", replace(H100, inner=3070), "an MLP width that is a multiple of 4, not 3070"),
        ("pipeline", "qkv", H100, "Use dtype=fp32"),
        ("wmma", "qkv", FP32, "Use dtype=bf16 or dtype=fp16"),
        ("wmma", "qkv", replace(H100, arch=75), "from sm_80 up"),
        ("wgmma", "proj", replace(H100, width=776), "a width that is a multiple of 64, not 776"),
        ("online", "attention", on_h100(n_head=6), "head size of 64, not 128"),
        # The production kernels would hand these to a backend, which is another rung.
        ("persistent", "qkv", replace(H100, arch=80), "needs a Hopper GPU"),
        ("wgmma", "attention", replace(H100, arch=100), "this is sm_100"),
        ("folded", "layernorm", FP32, "does not run in fp32"),
        ("dependent", "qkv", replace(H100, inner=3080), "an MLP width that is a multiple of 64"),
    ],
)
def test_other_cases_are_refused_by_name(name, stage, spec, words):
    with pytest.raises(Unsupported, match=re.escape(words)):
        owner(ladder.load(name), stage, spec)


@each(OWN)
def test_a_rung_compiles_without_spills_and_to_the_instruction_that_it_teaches(rung, tmp_path):
    spec = FP32 if "fp32" in rung.dtypes else H100
    cubin = tmp_path / "rung.cubin"
    (unit,) = {unit for stage in rung.stages for unit in ladder.load(rung.name).cuda_units(stage, spec)}
    log = compiler_says(unit, "-cubin", "-o", cubin)  # a third of the time of an object file
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
    assert "Potential Performance Loss" not in log
    assert "warning" not in log
    if instruction := {"wmma": "mma.sync", "wgmma": "wgmma"}.get(rung.name):
        assert set(sass.instructions(cubin).values()) == {instruction}


def test_every_cuda_file_belongs_to_a_rung():
    used = {path for rung in OWN for path in nvcc.dependencies(FOLDER / rung.source)}
    assert set(FOLDER.rglob("*.cu*")) <= used


@pytest.mark.parametrize(("name", "impl"), [("epilogues", "cuda"), ("folded", "fused")])
def test_only_the_rungs_before_pdl_build_the_production_sources_without_it(name, impl):
    for stage in STAGES:
        production = registry.load(impl).cuda_units(stage, H100)
        assert production and not any("GPT2_DEPENDENT_LAUNCH" in str(nvcc.flags_of(unit)) for unit in production)
        without_pdl = ladder.load(name).cuda_units(stage, H100)
        assert without_pdl == [replace(unit, defines=(*unit.defines, NO_PDL)) for unit in production]
        assert all(f"-D{NO_PDL}" in nvcc.flags_of(unit) for unit in without_pdl)


@pytest.mark.parametrize(("impl", "uses_pdl"), [("ladder.epilogues", False), ("cuda", True)])
def test_the_macro_decides_whether_a_launch_asks_for_pdl(impl, uses_pdl):
    (unit,) = registry.load(impl).cuda_units("layernorm", H100)
    attributes = re.findall(r"\.id = (cudaLaunchAttribute\w+)", compiler_says(unit, "-E"))
    assert ("cudaLaunchAttributeProgrammaticStreamSerialization" in attributes) == uses_pdl


@each([rung for rung in RUNGS if rung.stages != STAGES])
def test_a_starter_stands_alone(rung):
    for stage in rung.stages:
        if (rung.name, stage) != ("persistent", "mlp"):
            text = ladder.starter(rung.name, stage)
            assert f'extern "C" int {stage}(' in text
            assert "#include <gpt2block.h>" in text
            assert '#include "' not in text
            assert "#pragma once" not in text


def test_a_starter_with_nested_headers_compiles_in_another_folder(tmp_path):
    (file := tmp_path / "mine.cu").write_text(ladder.starter("wgmma", "mlp"), encoding="utf-8")
    (compiled,) = nvcc.compile_all([CudaUnit(file, 90, defines(find_precision("fp16")))])
    assert "wgmma_gemm" in nvcc.report(compiled)


@pytest.mark.parametrize(
    ("name", "stage", "words"),
    [
        ("naive", "layernorm", "Choose from ladder.thread, ladder.warp"),
        ("nonsense", "qkv", "Choose from ladder.naive"),
        ("naive", "block", "stage=block is not known"),
        ("folded", "attention", "Start from ladder.scores, ladder.online."),
        ("persistent", "mlp", "two sources"),
    ],
)
def test_where_there_is_no_starter_it_says_why(name, stage, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        ladder.starter(name, stage)
