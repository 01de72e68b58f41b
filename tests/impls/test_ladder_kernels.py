"""The rungs on a card, against float64. Select them with `-k`, as in `-k "wmma and bf16"`."""

import csv

import pytest
import torch

import gpt2block
from gpt2block.cli.main import main
from gpt2block.contract import STAGES
from gpt2block.impls import eager
from gpt2block.impls.ladder.rungs import HOPPER, RUNGS
from gpt2block.ladder.ladders import LADDERS
from tests.impls import test_stages as stages
from tests.impls.cases import Case, either_mask
from tests.impls.reference import assert_block_right, assert_right, parameters


def each(select):
    """Runs a test for every type of the selected rungs, which it gets as `rung` and `case`."""
    params = [
        pytest.param(
            rung,
            Case(f"ladder.{rung.name}", dtype, dtype, "cuda"),
            id=f"{rung.name}-{rung.stages[0]}-{dtype}",
            marks=pytest.mark.hopper if rung.archs == HOPPER else pytest.mark.gpu,
        )
        for rung in RUNGS
        if select(rung)
        for dtype in rung.dtypes
    ]
    return pytest.mark.parametrize(("rung", "case"), params)


def own(stage):
    """The production kernels have tests of their own."""
    return each(lambda rung: rung.source and stage in rung.stages)


@pytest.mark.parametrize("width", [768, 1024, 1280, 1600])
@each(lambda rung: True)
def test_a_rung_in_the_block_at_every_width(rung, case, width):
    source, x = case.source(width), case.normal(3, 129, width)
    block = gpt2block.from_hf(source, "eager", **dict.fromkeys(rung.stages, case.impl))
    assert {block.stages[stage] for stage in rung.stages} == {
        case.impl if rung.source or rung.plain_launch else rung.impl
    }
    assert_block_right(block(x), x, source, case.matmul)


@own("qkv")
def test_gemms(rung, case):
    for stage in rung.stages:
        stages.test_any_number_of_rows(case, stage)
        stages.test_a_channel_at_3000(case, stage)
        stages.test_every_argument_transposed_stepped_or_offset(case, stage)
        stages.test_arguments_are_left_alone_and_results_repeat(case, stage)
    stages.test_gelu_far_from_zero(case)


@pytest.mark.parametrize(
    "name", [pytest.param("shared", marks=pytest.mark.gpu), pytest.param("wgmma", marks=pytest.mark.hopper)]
)
def test_an_output_past_two_billion_elements(name):
    case = Case(f"ladder.{name}", "bf16", "bf16", "cuda")
    weight, bias = parameters(case.source())[2:4]
    x = case.normal(1024, 768).repeat(912, 1)
    got = case.run_stage("qkv", x, weight, bias)
    assert got.numel() > 2**31
    assert_right(got[-1024:], eager.qkv, [x[-1024:], weight, bias], case.matmul)


@either_mask
@own("attention")
def test_attention(rung, case, causal):
    stages.test_attention_at_any_length(case, causal)
    stages.test_attention_reads_nothing_of_the_next_sequence(case, causal)
    stages.test_attention_takes_three_different_layouts(case)
    stages.test_attention_uses_the_scale_it_is_given(case, 1.0)
    for score in (-88, 88):
        stages.test_scores_whose_exponential_leaves_fp32(case, score, causal)


@own("layernorm")
def test_layernorm(rung, case):
    stages.test_any_number_of_rows(case, "layernorm")
    stages.test_a_channel_at_3000(case, "layernorm")
    stages.test_layernorm_of_rows_with_a_mean_of_ten_deviations(case)
    stages.test_layernorm_of_rows_as_small_as_eps(case, 1e-5)
    stages.test_layernorm_of_constant_rows(case)


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "impl"), [("epilogues", "cuda"), ("folded", "fused")])
def test_plain_launches_change_no_bit(name, impl):
    case = Case(impl, "bf16", "bf16", "cuda")
    x, plain = case.normal(2, 129, 768), gpt2block.from_hf(case.source(), f"ladder.{name}")
    assert plain.stages == dict.fromkeys(STAGES, f"ladder.{name}")
    assert torch.equal(plain(x), case.block()(x))


@pytest.mark.hopper
@pytest.mark.parametrize("name", LADDERS)
def test_the_task_times_every_rung_and_the_library(name, tmp_path):
    assert main(["task=ladder", f"ladder={name}", "model=random", "seq=128", f"out={tmp_path}"]) == 0
    rows = list(csv.DictReader((tmp_path / name / "ladder.csv").read_text().splitlines()))
    assert len(rows) > len(LADDERS[name].steps)
    assert all(row["verdict"] == "pass" and float(row["library_share"]) > 0 for row in rows)
