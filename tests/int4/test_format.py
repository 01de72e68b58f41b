"""The format of `weights=int4`, and one layer in it."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import int4 as benchmark
from gpt2block.core import int4
from gpt2block.core.errors import Unsupported, UsageError
from tests.impls.cases import Case, cases, each
from tests.impls.reference import assert_right

(INTERPRETED,) = cases("cpu", "triton", "fp16")
EVERY = [
    INTERPRETED,
    *cases("cuda", "triton", "bf16", "fp16"),
    *(Case("cuda", each, each, "cuda", hopper=True) for each in ("bf16", "fp16")),
]
ops = torch.ops.gpt2block


def operators(case):
    return getattr(ops, f"{case.impl}_int4_pack"), getattr(ops, f"{case.impl}_int4_linear")


def awkward(case, outputs, inputs):
    """With constant, zero, one-sided and tiny groups, and an outlier."""
    weight = 0.05 * case.normal(outputs, inputs)
    weight[0], weight[1], weight[2], weight[3], weight[5, 3] = 0.3, -0.7, 0, weight[3].abs() + 1, 40
    weight[4] *= 1e-5
    return weight


def test_a_groups_range_is_spread_over_the_codes():
    codes, zeros, scales = ops.int4_quantise(
        torch.cat([(torch.arange(128) % 16 - 5) / 4, torch.tensor([0.0, 1, 3])])[None].half()
    )
    assert (zeros.tolist(), scales.tolist()) == ([[5, 0]], [[0.25, float(torch.tensor(0.2).half())]])
    assert codes[0, :16].tolist() == [*range(16)] and codes[0, 128:].tolist() == [0, 5, 15]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_constant_group_is_exact_and_others_are_within_half_a_step(dtype):
    weight = awkward(Case("eager", dtype, dtype, "cpu"), 40, 576)
    rounded, steps = int4.rounded_weight(weight), int4.quantise(weight).scales.repeat_interleave(128, 1)[:, :576]
    assert torch.equal(rounded[:3], weight[:3])
    assert ((rounded.float() - weight.float()).abs() <= 0.6 * steps.float() + 2**-21).all()


@each(EVERY)
def test_the_kernels_weights_are_the_formats_bit_for_bit(case):
    pack, linear = operators(case)
    weight, identity = awkward(case, 192, 192), torch.eye(192).to(case.normal(1))
    packed = pack(weight)
    for rows in (1, 8, 16, 48, 192) if case.on_gpu else (192,):
        got = torch.cat([linear(part, packed) for part in identity.split(rows)])
        assert torch.equal(got.T, int4.rounded_weight(weight)), rows


@each(EVERY)
def test_any_number_of_rows(case):
    pack, linear = operators(case)
    layers = [(64, 64), (576, 960), (1536, 576), (2048, 16384), (14336, 4096), (1216, 20032)] if case.on_gpu else []
    for inputs, outputs in [*layers, *[(131, 9), (200, 70)] * (case.impl == "triton")]:
        weight, bias = inputs**-0.5 * case.normal(outputs, inputs), case.normal(outputs, seed=1)
        packed, dequantised = pack(weight, bias), int4.rounded_weight(weight)
        for rows in (1, 2, 3, 9, 16, 17, 33, 64, 65, 300, 1024) if case.on_gpu else (1, 19):
            x = case.normal(rows, inputs, seed=rows)
            assert_right(
                linear(x, packed), lambda *args, matmul=None: F.linear(*args), (x, dequantised, bias), case.dtype
            )


@each(EVERY[1:])
def test_a_stage_is_not_overwritten_before_it_is_read(case):
    """With 16 long rows, the reads of a stage queue behind the loads of the rows."""
    pack, linear = operators(case)
    x, packed = case.normal(16, 14336), pack(0.01 * case.normal(4096, 14336))
    first, *later = (linear(x, packed) for _ in range(50))
    assert all(torch.equal(first, result) for result in later)


@each(EVERY)
def test_the_operators_pass_opcheck(case):
    (pack, linear), weight = operators(case), case.normal(64, 192)
    for operator, args in (
        (ops.int4_quantise, (weight,)),
        (pack, (weight,)),
        (linear, (case.normal(2, 3, 192), pack(weight))),
    ):
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_wrong_arguments_are_refused_with_the_cause():
    (pack, linear), weight = operators(INTERPRETED), INTERPRETED.normal(8, 40)
    for inputs in (30, 38):
        with pytest.raises(UsageError, match="not what triton_int4_pack makes"):
            linear(weight[:, :inputs], pack(weight))
    with pytest.raises(UsageError, match=r"must be torch\.bfloat16 or"):
        pack(weight.float())
    with pytest.raises(Unsupported, match="not finite"):
        pack(weight / 0)
    with pytest.raises(Unsupported, match="multiples of 64, not 8 × 40"):
        ops.cuda_int4_pack(weight)


def test_the_benchmark_draws_right_results_and_gives_a_wrong_one_no_figure(monkeypatch, tmp_path):
    contenders, like = {name: benchmark.CONTENDERS[name] for name in ("triton", "bf16")}, INTERPRETED.normal(0)
    for name, value in {"CONTENDERS": contenders, "LAYERS": [(64, 16)], "SWEPT_ROWS": (1, 2), "MOST_COPIES": 1}.items():
        monkeypatch.setattr(benchmark, name, value)
    assert (
        len(list(benchmark.table_rows(like, tmp_path / "sweep.png"))) == 5 and (tmp_path / "sweep.png").stat().st_size
    )
    contenders["triton"] = contenders["bf16"]
    with pytest.raises(SystemExit, match="No figure"):
        list(benchmark.table_rows(like, None))
