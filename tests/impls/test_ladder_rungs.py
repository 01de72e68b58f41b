"""The rungs as implementations, as far as that shows without a GPU."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import gpt2block
from gpt2block import catalog, plan
from gpt2block.build import binaries
from gpt2block.build.survey import parts_of
from gpt2block.contract import STAGES, Shape, Spec, Unsupported
from gpt2block.impls import ladder
from gpt2block.impls.ladder import plain_launch
from gpt2block.impls.ladder.rungs import RUNGS
from gpt2block.native import nvcc
from gpt2block.native.library import defines
from tests.impls.reference import hf_block

FOLDER = Path(ladder.__file__).resolve().parent
H100 = Spec(768, 12, 3072, 1e-5, 0.125, True, "bf16", "bf16", 90)
FP32 = replace(H100, dtype="fp32", matmul="fp32")
PREFILL = Shape(1, 1024)
OWN = [rung for rung in RUNGS if rung.source]


def each(rungs):
    return pytest.mark.parametrize("rung", rungs, ids=lambda rung: f"{rung.name}-{rung.stages[0]}")


def compiler_says(unit, *options):
    command = [nvcc.find_nvcc(), *options, *unit.flags, f"-I{nvcc.INCLUDE}", unit.source]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_naming_a_rung_and_planning_the_task_do_not_import_pytorch():
    code = (
        "import sys, gpt2block.cli.ladder; from gpt2block import catalog; catalog.kernel('qkv', 'ladder.naive');"
        "catalog.load('ladder').starter('naive', 'qkv'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_member_is_one_object():
    assert all(catalog.load(f"ladder.{name}") is ladder.member(name) for name in ladder.members())
    with pytest.raises(ValueError, match="Did you mean rung=naive"):
        ladder.member("niave")


def test_the_family_is_not_an_implementation():
    with pytest.raises(Unsupported, match=r"as in qkv=ladder\.naive"):
        gpt2block.from_hf(hf_block(128, 2), "eager", qkv="ladder")
    with pytest.raises(Unsupported):  # so task=build without impl builds no rung
        list(parts_of("ladder", "qkv", H100, PREFILL, context=0, cut=False))


@each(RUNGS)
def test_a_rung_covers_every_gpt2_and_names_what_runs(rung):
    runs = f"ladder.{rung.name}" if rung.source or rung.plain_launch else rung.impl
    for width in (768, 1024, 1280, 1600):
        for dtype in rung.dtypes:
            spec = replace(H100, width=width, heads=width // 64, inner=4 * width, dtype=dtype, matmul=dtype)
            assert {plan.owner(f"ladder.{rung.name}", stage, spec) for stage in rung.stages} == {runs}


@pytest.mark.parametrize(
    ("name", "stage", "spec", "words"),
    [
        ("naive", "attention", H100, "ladder.naive is not a rung of attention. Choose from ladder.scores, "),
        ("naive", "qkv", replace(FP32, arch=None), "this is a CPU"),
        ("naive", "qkv", replace(FP32, matmul="tf32"), "Use matmul=fp32"),
        ("vectors", "mlp", replace(H100, inner=3070), "an MLP width that is a multiple of 4, not 3070"),
        ("pipeline", "qkv", H100, "Use dtype=fp32"),
        ("wmma", "qkv", FP32, "Use dtype=bf16 or dtype=fp16"),
        ("wmma", "qkv", replace(H100, arch=75), "from sm_80 up"),
        ("wgmma", "proj", replace(H100, width=776), "a width that is a multiple of 64, not 776"),
        ("online", "attention", replace(H100, heads=6), "head size of 64, not 128"),
        # The production kernels would hand these to a sibling, which is another rung.
        ("persistent", "qkv", replace(H100, arch=80), "needs a Hopper GPU"),
        ("wgmma", "attention", replace(H100, arch=100), "this is sm_100"),
        ("folded", "layernorm", FP32, "does not run in fp32"),
        ("dependent", "qkv", replace(H100, inner=3080), "an MLP width that is a multiple of 64"),
    ],
)
def test_other_cases_are_refused_by_name(name, stage, spec, words):
    with pytest.raises(Unsupported, match=re.escape(words)):
        plan.owner(f"ladder.{name}", stage, spec)


@each(OWN)
def test_a_rung_compiles_without_spills_and_to_the_instruction_that_it_teaches(rung, tmp_path):
    spec, cubin = FP32 if "fp32" in rung.dtypes else H100, tmp_path / "rung.cubin"
    (unit,) = {unit for stage in rung.stages for unit in ladder.member(rung.name).units(stage, spec)}
    log = compiler_says(unit, "-cubin", "-o", cubin)  # a third of the time of an object file
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
    assert "Potential Performance Loss" not in log
    assert "warning" not in log
    if instruction := {"wmma": "mma.sync", "wgmma": "wgmma"}.get(rung.name):
        assert set(binaries.instructions(cubin).values()) == {instruction}


def test_every_cuda_file_belongs_to_a_rung():
    used = {path for rung in OWN for path in nvcc.dependencies(FOLDER / rung.source)}
    assert set(FOLDER.rglob("*.cu*")) - used == {plain_launch.HEADER.resolve()}


@pytest.mark.parametrize(("name", "impl"), [("epilogues", "cuda"), ("folded", "fused")])
def test_the_plainly_launched_rungs_build_the_production_sources(name, impl):
    for stage in STAGES:
        plain, usual = ladder.member(name).units(stage, H100), catalog.load(impl).units(stage, H100)
        assert [vars(unit) for unit in plain] == [vars(unit) for unit in usual]
        assert {type(unit) for unit in plain} == {plain_launch.PlainUnit}
        assert {type(unit) for unit in usual} == {nvcc.Unit}
        assert not {nvcc.object_path(unit) for unit in plain} & {nvcc.object_path(unit) for unit in usual}


def test_a_plain_build_sets_no_attribute_for_dependent_launch():
    (unit,) = ladder.member("epilogues").units("layernorm", H100)
    attributes = re.findall(r"\.id = (cudaLaunchAttribute\w+)", compiler_says(unit, "-E"))
    assert "cudaLaunchAttributeIgnore" in attributes
    assert "cudaLaunchAttributeProgrammaticStreamSerialization" not in attributes


@each([rung for rung in RUNGS if rung.stages != STAGES])
def test_a_starter_stands_alone(rung):
    for stage in rung.stages:
        if (rung.name, stage) != ("persistent", "mlp"):
            text = ladder.starter(rung.name, stage)
            assert f'extern "C" int {stage}(' in text
            assert "#include <gpt2block.h>" in text
            assert '#include "' not in text
            assert "#pragma once" not in text
            assert text == ladder.starter(f"ladder.{rung.name}", stage)


def test_a_starter_with_nested_headers_compiles_in_another_folder(tmp_path):
    (file := tmp_path / "mine.cu").write_text(ladder.starter("wgmma", "mlp"), encoding="utf-8")
    (compiled,) = nvcc.compile_all([nvcc.Unit(file, 90, defines("fp16", "fp16"))])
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
