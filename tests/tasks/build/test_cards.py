"""Compiles every default kernel for each family of cards, and holds it to that card's rules."""

from pathlib import Path

import pytest

from gpt2block.build.survey import parts_of, survey
from gpt2block.contract import STAGES, Shape, Spec
from gpt2block.native import nvcc

IMPLS = Path(__file__).parents[2] / "impls"
PREFILL = Shape(1, 1024)
T4, A100, RTX_3090, H100, B200 = 75, 80, 86, 90, 100
# A case costs a minute or two. The RTX 3090 has the least shared memory, so it takes the other precisions.
CASES = [(H100, "bf16"), (A100, "bf16"), (B200, "bf16"), (RTX_3090, "fp16"), (RTX_3090, "fp32")]
DEFAULTS = ("cuda", "fused", "triton")
MATRIX_STAGES = ("qkv", "attention", "proj", "mlp")
TENSOR_CORES = {"mma.sync", "wgmma", "tcgen05"}
NATIVE = {H100: "wgmma", B200: "tcgen05"}  # mma.sync elsewhere


def gpt2(arch, dtype):
    return Spec(768, 12, 3072, 1e-5, 0.125, True, dtype, dtype, arch)


def built(impl, arch, dtype):
    return survey(impl, {}, gpt2(arch, dtype), PREFILL)


def expected_instructions(impl, arch, dtype):
    if dtype == "fp32":  # exact, which no tensor core is
        return set()
    if (impl, arch) == ("cuda", B200):  # there is no hand-written tcgen05
        return {"mma.sync"}
    return {NATIVE.get(arch, "mma.sync")}


@pytest.mark.parametrize("impl", DEFAULTS)
@pytest.mark.parametrize(("arch", "dtype"), CASES)
def test_default_kernels_have_no_fault_and_use_the_cards_own_instruction(arch, dtype, impl):
    report = built(impl, arch, dtype)
    assert (report.faults, report.refusals) == ([], ())
    kernels = [row.kernel for row in report.rows]
    unsized = [k.name for k in kernels if k.dynamic_shared is None or (k.instruction in TENSOR_CORES and not k.shared)]
    assert unsized == [], "launch them as launch<kernel, bytes>"
    decode = [row for row in report.rows if row.kernel.name == "decode_block"]  # too few rows for wgmma's 64
    assert [row.kernel.instruction for row in decode] == ["mma.sync"] * ((impl, arch) == ("fused", H100))
    for stage in MATRIX_STAGES:
        found = {row.kernel.instruction for row in report.rows if stage in row.stages and row not in decode}
        assert found, f"{impl} has no kernel for {stage}"
        assert found & TENSOR_CORES == expected_instructions(impl, arch, dtype), f"{impl}'s {stage}"


def test_the_fp32_kernels_fit_a_t4():
    report = built("cuda_fp32", T4, "fp32")
    assert report.faults == []
    assert {row.kernel.instruction for row in report.rows} == {"FFMA"}


def test_those_cases_compile_every_cuda_file():
    compiled = set()
    for spec in (gpt2(*case) for case in CASES):
        for impl in DEFAULTS:
            for stage in STAGES:
                units = [
                    unit for part in parts_of(impl, stage, spec, PREFILL, context=0, cut=False) for unit in part.units
                ]
                compiled.update(path for unit in units for path in nvcc.dependencies(unit.source))
    for elsewhere in ("ladder", "fused/solve"):  # tests/ladder and tests/leetgpu compile these
        compiled.update(path.resolve() for path in (IMPLS / elsewhere).rglob("*.cu*"))
    assert {path.resolve() for path in IMPLS.rglob("*.cu*")} - compiled == set()
