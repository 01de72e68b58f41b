"""`fused` on weights that are new in every call."""

from dataclasses import replace

import pytest
import torch

from gpt2block.core import registry
from gpt2block.core.planner import owner
from gpt2block.impls import fused_triton
from gpt2block.impls.fused import converting
from gpt2block.models.from_hf import build_block
from gpt2block.results.job import Variant
from gpt2block.tasks.build.survey import survey
from tests.impls.cases import either_mask
from tests.impls.reference import assert_block_right, new_hf_block, normal
from tests.tasks.build_task.specs import gpt2, prefill

FRESH = replace(gpt2(90, "fp32-fp16"), fresh_weights=True)


def test_its_kernels_build_without_a_fault():
    report = survey("fused", {}, FRESH, prefill(FRESH))
    assert report.faults == []
    assert {row.kernel.name for row in report.rows} >= set(converting.KERNEL_STAGES)


@pytest.mark.parametrize(
    "change", [{"fresh_weights": False}, {"arch": 80}, {"inner": 2048}, {"eps": 1e-6}, {"params": {"qkv": {"tma": 0}}}]
)
def test_any_other_case_goes_to_triton(change):
    assert owner(registry.load("fused"), "qkv", replace(FRESH, **change)) is fused_triton.IMPL


@pytest.mark.hopper
@either_mask
@pytest.mark.parametrize("swaps", [{}, {"attention": "eager"}], ids=["whole", "cut"])
def test_any_shape_on_weights_that_change_in_place(swaps, causal):
    source = new_hf_block(768, 12, "fp32", "cuda")
    block = build_block(source, Variant("", "fused", swaps), "fp16", causal=causal, fresh_weights=True)
    assert block.stages["qkv"] == ("fused_triton" if swaps else "fused")
    for seed, (batch, seq) in enumerate([(1, 1024), (1, 1), (3, 77), (5, 900)]):
        with torch.no_grad():
            source.mlp.c_fc.weight.copy_(source.mlp.c_fc.weight.roll(1, 0))
        block.refresh()
        x = normal(batch, seq, 768, like=source.ln_1.weight, seed=seed)
        assert_block_right(block(x), x, source, "fp16", causal)
