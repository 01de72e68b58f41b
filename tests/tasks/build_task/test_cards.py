"""Compiles every default kernel for each family of cards, and holds it to that card's rules."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest

from gpt2block.core import registry
from gpt2block.core.family import STAGES
from gpt2block.core.spec import ForwardContext
from gpt2block.impls.fused import converting
from gpt2block.impls.ladder.rungs import RUNGS
from gpt2block.native import nvcc, toolchain, tools
from gpt2block.tasks.build.survey import parts_of, survey
from gpt2block.tasks.leetgpu.export import CUDA_ENTRY
from tests.tasks.build_task.specs import gpt2, prefill, qwen

IMPLS = Path(__file__).parents[3] / "impls"
T4, A100, RTX_3090, RTX_4090, H100, B200 = 75, 80, 86, 89, 90, 100
# A case costs a minute or two. The RTX 3090 has the least shared memory, so it takes the other precisions.
CASES = [(H100, "bf16"), (A100, "bf16"), (B200, "bf16"), (RTX_3090, "fp16"), (RTX_3090, "fp32")]
DEFAULTS = ("cuda", "fused", "triton")
MATRIX_STAGES = ("qkv", "attention", "proj", "mlp")
TENSOR_CORES = {"mma.sync", "wgmma", "tcgen05"}
NATIVE = {H100: "wgmma", B200: "tcgen05"}  # mma.sync elsewhere


def built(impl, arch, dtype):
    spec = gpt2(arch, dtype)
    return survey(impl, {}, spec, prefill(spec))


def expected_instructions(arch, dtype):
    if dtype == "fp32":  # exact, which no tensor core is
        return set()
    return {NATIVE.get(arch, "mma.sync")}


@pytest.mark.slow
@pytest.mark.parametrize("impl", DEFAULTS)
@pytest.mark.parametrize(("arch", "dtype"), CASES)
def test_default_kernels_have_no_fault_and_use_the_cards_own_instruction(arch, dtype, impl):
    report = built(impl, arch, dtype)
    on_cuda_12 = toolchain.release(tools.find_nvcc(arch)).major == 12  # test_oldest_nvcc.py bounds its one spill
    faults = [fault for fault in report.faults if not (on_cuda_12 and "decode_block spills" in fault)]
    assert (faults, report.not_covered) == ([], {})
    kernels = [row.kernel for row in report.rows]
    unsized = [k.name for k in kernels if k.dynamic_shared is None or (k.instruction in TENSOR_CORES and not k.shared)]
    assert unsized == [], "launch them as launch<kernel, bytes>"
    few_rows = "decode_block", "SkinnyGemm", "StreamingGemm", "DecodeAttention"  # too few for wgmma's 64
    decode = [row for row in report.rows if any(name in row.kernel.name for name in few_rows)]
    assert {row.kernel.instruction for row in decode} == (
        {"mma.sync"} if arch in NATIVE and impl != "triton" else set()
    )
    for stage in MATRIX_STAGES:
        found = {row.kernel.instruction for row in report.rows if stage in row.stages and row not in decode}
        assert found, f"{impl} has no kernel for {stage}"
        assert found & TENSOR_CORES == expected_instructions(arch, dtype), f"{impl}'s {stage}"


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "impl"), [(H100, "cuda"), (H100, "triton"), (B200, "cuda"), (RTX_4090, "triton")])
def test_the_fp8_kernels_have_no_fault_and_use_the_cards_own_instruction(arch, impl):
    report = built(impl, arch, "bf16-fp8")
    assert (report.faults, report.not_covered) == ([], {})
    assert {row.kernel.instruction for row in report.rows} & TENSOR_CORES == expected_instructions(arch, "bf16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "impl", "dtype", "head_dim"),
    [
        (H100, "fused", "bf16", 128),
        (B200, "fused", "bf16", 128),
        (H100, "cuda", "bf16-fp8", 64),
        (A100, "cuda", "bf16", 64),
        (H100, "fused", "bf16-int4", 128),
        (H100, "triton", "fp16-int4", 128),
        (H100, "triton", "bf16", 128),
    ],
)
def test_llamas_kernels_have_no_fault_and_use_the_cards_own_instruction(arch, impl, dtype, head_dim):
    spec = qwen(arch, dtype, head_dim)
    report = survey(impl, {}, spec, prefill(spec))
    assert (report.faults, report.not_covered, {row.impl.removesuffix("_mma") for row in report.rows}) == (
        [],
        {},
        {impl},
    )
    for stage in MATRIX_STAGES:
        assert NATIVE.get(arch, "mma.sync") in {row.kernel.instruction for row in report.rows if stage in row.stages}


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "kv_dtype"), [(H100, None), (H100, "fp8"), (B200, "fp8")])
def test_the_paged_kernels_have_no_fault(arch, kv_dtype):
    spec = qwen(arch)
    case = replace(prefill(spec), seq=1, context=1023, cache="paged", page_size=16, kv_dtype=kv_dtype)
    for impl, kernel in (("cuda", "paged_decode"), ("triton", "attend_in_pages")):
        report = survey("eager", {"attention": impl}, spec, case)
        assert report.faults == [] and kernel in {row.kernel.name for row in report.rows}


@pytest.mark.slow
def test_four_bit_weights_build_for_a_b200():
    spec = gpt2(B200, "bf16-int4")
    report = survey("fused", {}, spec, prefill(spec))
    assert (report.faults, report.not_covered) == ([], {})
    assert all("StreamedWeights" in row.kernel.name for row in report.rows if "Gemm" in row.kernel.name)


@pytest.mark.slow
def test_the_fp32_kernels_fit_a_t4():
    report = built("cuda_fp32", T4, "fp32")
    assert report.faults == []
    assert {row.kernel.instruction for row in report.rows} == {"FFMA"}


def test_every_cuda_file_is_compiled_by_those_cases_the_export_or_a_rung():
    """leetgpu/test_cuda_export.py compiles the export, and the ladder's tests compile the rungs."""
    sources = {CUDA_ENTRY, converting.UNIT.source, *(IMPLS / "ladder" / rung.source for rung in RUNGS if rung.source)}
    for (arch, dtype), impl, stage in itertools.product([*CASES, (H100, "bf16-fp8")], DEFAULTS, STAGES):
        parts = parts_of(registry.load(impl), stage, gpt2(arch, dtype), ForwardContext(1, 1024), cut=False)
        sources.update(unit.source for part in parts for unit in part.units)
    sources.update(
        unit.source for stage in STAGES for unit in registry.port("fused", "llama").cuda_units(stage, qwen(H100))
    )
    sources.update(unit.source for unit in registry.load("cuda").paged_units(qwen(H100), None))
    compiled = {path for source in sources for path in nvcc.dependencies(source)}
    assert {path.resolve() for path in IMPLS.rglob("*.cu*")} - compiled == set()
