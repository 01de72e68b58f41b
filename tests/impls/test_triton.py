"""What is particular to the Triton kernels: their tiles, tunables, head sizes, TF32 rounding and cross-compilation."""

import dataclasses

import pytest
import torch

import gpt2block
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import ForwardContext
from gpt2block.impls import eager, fused_triton, triton
from gpt2block.impls.triton import gemm, tiles
from gpt2block.native.triton_launch import Card
from tests.impls.cases import cases, each, either_mask
from tests.impls.reference import assert_block_right, assert_right, hf_block, parameters, spec_of

INTERPRETED, COMPILED = cases("cpu", "triton", "fp16"), cases("cuda", "triton", "bf16")
H100 = Card(90, 132)


def spec_for(arch, dtype="bf16"):
    return dataclasses.replace(spec_of(hf_block(128, 2)), arch=arch, precision=find_precision(dtype))


def check_mlp(case, rows, **tile):
    args = [case.normal(rows, case.width), *parameters(case.source())[8:], case.normal(rows, case.width, seed=1)]
    assert_right(case.run_stage("mlp", *args, **tile), eager.mlp, args, case.matmul, residual=args[-1])


@each(cases("cpu", "triton", "fp32-tf32", "fp32-fp16") + cases("cpu", "fused_triton", "fp32-tf32", "fp32-fp16"))
def test_mixed_precision_in_the_interpreter(case):
    for x in (case.normal(2, 33, case.width), (case.normal(1, 17, case.width) + 10) / 8):
        assert_block_right(case.block()(x), x, case.source(), case.matmul)


@each(cases("cpu", "triton", "fp32-tf32") + cases("cuda", "triton", "fp32-tf32"))
def test_tf32_rounds_to_nearest_and_keeps_a_nan(case):
    step = 2.0**-10  # between TF32 numbers just above 1
    x = torch.full((2, 64), 1 + 0.75 * step, device=case.device)
    weight = torch.eye(64, device=case.device) * (1 + 0.75 * step)
    x.view(torch.int32)[1, 0] = 0x7FFFFFFF  # the NaN that a GPU makes
    got = case.run_stage("qkv", x, weight, torch.zeros_like(x[0]))
    assert got[0].tolist() == [(1 + step) ** 2] * 64
    assert got[1].isnan().all()


@pytest.mark.parametrize("head_dim", [16, 20, 48, 80])  # rows of 20 are not aligned for TMA
@each(INTERPRETED + COMPILED)
def test_other_head_sizes(case, head_dim):
    args = [*case.normal(2, 67, 3, 3, head_dim).unbind(2), True, head_dim**-0.5]
    assert_right(case.run_stage("attention", *args), eager.attention, args, case.matmul)


@each(INTERPRETED + COMPILED)
def test_heads_in_groups_with_a_short_last_one(case, monkeypatch):
    monkeypatch.setattr(triton.flash, "GROUP_BYTES", 2 * 2 * 17 * 64 * 2)  # two heads' keys and values
    args = [*case.normal(1, 17, 3, 5, 64).unbind(2), True, 0.125]
    assert_right(case.run_stage("attention", *args), eager.attention, args, case.matmul)


@each(cases("cpu", "triton", "fp16") + cases("cpu", "fused_triton", "fp16") + cases("cuda", "fused_triton", "bf16"))
def test_a_width_that_tma_cannot_address(case):
    x = case.normal(2, 17, 60)
    assert_block_right(case.block(60, 20)(x), x, case.source(60, 20), case.matmul)


@pytest.mark.parametrize("table", ["AMPERE", "CONSUMER"])
@each(INTERPRETED + COMPILED)
def test_the_gemm_tiles_of_cards_without_tma(case, table):
    for tile in getattr(tiles, table):
        check_mlp(case, 129, **tile._asdict())


@either_mask
@each(INTERPRETED + COMPILED)
def test_the_attention_tile_of_cards_without_tma(case, causal):
    tile = tiles.for_attention(Card(80, 108), case.matmul, 4, 129, 64)
    args = [*case.normal(2, 129, 3, 2, 64).unbind(2), causal, 0.125]
    assert_right(case.run_stage("attention", *args, **tile._asdict()), eager.attention, args, case.matmul)


@pytest.mark.parametrize("persistent", [False, True])
@each(INTERPRETED)
def test_more_rows_of_tiles_than_a_group(case, persistent):
    check_mlp(case, 16 * 9 + 1, block_m=16, block_n=256, block_k=256, persistent=persistent)


@each(COMPILED)
def test_a_card_with_114_multiprocessors(case, monkeypatch):
    card = gemm.card_of(torch.device("cuda"))
    monkeypatch.setattr(gemm, "card_of", lambda device: card._replace(sms=114))
    check_mlp(case, 8191)


@pytest.mark.parametrize("impl", ["triton", "fused_triton"])
def test_tunables_reach_every_launch(impl, monkeypatch):
    launched, real_launch = [], gemm.launch

    def record(kernel, grid, device, *args, **keywords):
        launched.append(keywords["BLOCK_M"])
        real_launch(kernel, grid, device, *args, **keywords)

    for module in (triton.norm, triton.gemm, triton.flash):
        monkeypatch.setattr(module, "launch", record)
    (case,) = cases("cpu", impl, "fp32")
    params = {stage: {"block_m": size} for stage, size in zip(STAGES, (8, 16, 32, 256, 128), strict=True)}
    x = case.normal(1, 9, case.width)
    assert_block_right(gpt2block.from_hf(case.source(), impl, params=params)(x), x, case.source(), "fp32")
    assert launched == [8, 16, 32, 256, 8, 128, 128]


@pytest.mark.parametrize("impl", ["triton", "fused_triton"])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"attention": {"block_k": 64}}, r"params\.attention\.block_k is not a tunable.*It has block_m, block_n"),
        ({"attention": {"block_n": 96}}, r"params\.attention\.block_n=96 .*Choose from 16, 32, 64, 128, 256\."),
        ({"mlp": {"block_n": 112}}, r"params\.mlp\.block_n=112 .*80, 96, 128"),
        ({"qkv": {"num_warps": "four"}}, r"params\.qkv\.num_warps=four"),
    ],
)
def test_a_wrong_tunable_says_what_to_type(impl, params, message):
    with pytest.raises(ValueError, match=message):
        gpt2block.from_hf(hf_block(32, 2), impl, params=params)


def test_what_is_not_covered_is_refused_by_name():
    with pytest.raises(Unsupported, match="dtype=bf16"):
        gpt2block.from_hf(hf_block(32, 2, "bf16"), "triton")
    with pytest.raises(Unsupported, match="up to 128, not 160"):
        gpt2block.from_hf(hf_block(160, 1), "fused_triton")
    with pytest.raises(Unsupported, match="launch=single"):
        gpt2block.from_hf(hf_block(32, 2), "fused_triton", launch="single")
    with pytest.raises(Unsupported, match="sm_75"):
        triton.check("qkv", spec_for(75))
    with pytest.raises(ValueError, match="positive scale"):
        triton.attention(*torch.ones(3, 1, 1, 1, 16), True, 0.0)


def test_a_swap_unfolds_only_its_own_layernorm():
    stages = gpt2block.from_hf(hf_block(32, 2), "fused_triton", mlp="eager").stages
    assert stages == {**dict.fromkeys(STAGES, "fused_triton"), "layernorm": "fused_triton+triton", "mlp": "eager"}


@pytest.mark.parametrize(("inputs", "outputs"), [(768, 2304), (768, 768), (768, 3072), (3072, 768)])
def test_the_rule_fills_an_h100_at_1024_rows(inputs, outputs):
    tile = tiles.for_gemm(H100, "bf16", 1024, inputs, outputs, outputs == 768)
    count = -(-1024 // tile.block_m) * -(-outputs // tile.block_n)
    assert count / (-(-count // H100.sms) * H100.sms) > 0.7


@pytest.mark.parametrize(("arch", "instruction"), [(80, "mma.sync"), (90, "wgmma"), (100, "tcgen05.mma")])
def test_cross_compiling_after_interpreting(arch, instruction, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # a cached kernel would not touch the patched language
    x = torch.ones(1, 32)
    assert triton.layernorm(x, x[0], x[0], 1e-5).tolist() == x.tolist()
    statistics, folded = fused_triton.triton_kernels("qkv", spec_for(arch), ForwardContext(1, 128))
    assert (statistics.name, folded.name) == ("row_statistics", "gemm")
    assert instruction in folded.asm["ptx"]
    assert ("griddepcontrol.wait" in folded.asm["ptx"]) == folded.metadata.launch_pdl == (arch >= 90)
