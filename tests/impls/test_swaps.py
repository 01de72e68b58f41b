"""Every implementation of every stage, swapped alone into a block. test_compile.py has `compile`."""

import pytest

import gpt2block
from gpt2block.core.family import STAGES
from tests.impls.cases import Case, cases, each
from tests.impls.reference import assert_block_right

ON_ANY_GPU = ("hf", "eager", "libs", "triton", "fused_triton", "cuda_mma")
ON_HOPPER = [pytest.param(guest, marks=pytest.mark.hopper) for guest in ("cuda", "fused")]  # elsewhere they dispatch
ON_A_CPU = ("hf", "eager", "triton", "fused_triton")
FALLBACKS = {  # what runs a stage that the guest has only as part of a fusion
    "hf": dict.fromkeys(STAGES, "eager"),
    "fused": dict.fromkeys(("layernorm", "qkv", "mlp"), "cuda"),
    "fused_triton": dict.fromkeys(("layernorm", "qkv", "mlp"), "triton"),
}


def check_swaps(case, guest):
    source, x = case.source(), case.normal(2, 65 if case.on_gpu else 5, case.width)
    fallbacks = {} if guest == case.impl else FALLBACKS.get(guest, {})
    for stage in STAGES:
        block = gpt2block.from_hf(source, case.impl, matmul=case.matmul, **{stage: guest})
        assert block.stages[stage] == fallbacks.get(stage, guest)
        try:
            assert_block_right(block(x), x, source, case.matmul)
        except AssertionError as error:
            error.add_note(f"with {stage}={guest}, which ran as {block.stages}")
            raise


@pytest.mark.parametrize("guest", [*ON_ANY_GPU, *ON_HOPPER], ids="guest_{}".format)
@each([Case("eager", "bf16", "bf16", "cuda"), Case("fused", "bf16", "bf16", "cuda", hopper=True)])
def test_swaps_in_bf16(case, guest):
    check_swaps(case, guest)


@pytest.mark.parametrize("guest", ["eager", "libs", "triton", "cuda_fp32"], ids="guest_{}".format)
@each([case for impl in ("eager", "libs", "cuda", "fused") for case in cases("cuda", impl, "fp32")])
def test_swaps_in_fp32(case, guest):
    check_swaps(case, guest)


@pytest.mark.parametrize("guest", ["eager", "libs", "triton"], ids="guest_{}".format)
@each([case for impl in ("eager", "libs", "fused_triton") for case in cases("cuda", impl, "fp32-fp16")])
def test_swaps_with_fp16_operands(case, guest):
    check_swaps(case, guest)


@pytest.mark.parametrize("guest", ON_A_CPU, ids="guest_{}".format)
@each([case for impl in ON_A_CPU for case in cases("cpu", impl, "fp32")])
def test_swaps_on_a_cpu(case, guest):
    check_swaps(case, guest)
