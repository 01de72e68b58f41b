"""The ladder's own kernels in a block on a card. test_stages.py checks each of them alone."""

import csv

import pytest
import torch

import gpt2block
from gpt2block.cli.main import main
from gpt2block.core.family import STAGES
from gpt2block.impls import eager
from gpt2block.impls.ladder.rungs import ATTENTION, GEMMS, LAYERNORM
from gpt2block.tasks.ladder.ladders import LADDERS
from tests.impls.cases import Case, rungs
from tests.impls.reference import assert_block_right, assert_right, parameters

OWN_KERNELS = [
    pytest.param(case, stages, id=f"{case}-{stages[0]}", marks=case.marks)
    for stages in (GEMMS, ATTENTION, LAYERNORM)
    for case in rungs(stages[0])
]


@pytest.mark.parametrize("width", [768, 1024, 1280, 1600])
@pytest.mark.parametrize(("case", "stages"), OWN_KERNELS)
def test_a_rung_in_the_block_at_every_width(case, stages, width):
    source, x = case.source(width), case.normal(3, 129, width)
    block = gpt2block.from_hf(source, "eager", **dict.fromkeys(stages, case.impl))
    assert {block.stages[stage] for stage in stages} == {case.impl}
    assert_block_right(block(x), x, source, case.matmul)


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


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "impl"), [("epilogues", "cuda"), ("folded", "fused")])
def test_launching_without_pdl_changes_no_bit(name, impl):
    case = Case(impl, "bf16", "bf16", "cuda")
    x = case.normal(2, 129, 768)
    plain = gpt2block.from_hf(case.source(), f"ladder.{name}")
    assert plain.stages == dict.fromkeys(STAGES, f"ladder.{name}")
    assert torch.equal(plain(x), case.block()(x))


@pytest.mark.hopper
@pytest.mark.parametrize("name", LADDERS)
def test_the_task_times_every_rung_and_the_library(name, tmp_path):
    assert main(["task=ladder", f"ladder={name}", "model=random", "seq=128", f"out={tmp_path}"]) == 0
    rows = list(csv.DictReader((tmp_path / name / "ladder.csv").read_text().splitlines()))
    assert len(rows) > len(LADDERS[name].steps)
    assert all(row["verdict"] == "pass" and float(row["library_share"]) > 0 for row in rows)
