"""The fused operators of `torch.ops.gpt2block`. On a CPU, Triton's run in its interpreter."""

import pytest
import torch

from benchmarks import operators as benchmark
from gpt2block.core.errors import Unsupported
from tests.impls.cases import cases, each
from tests.impls.reference import ROUNDING
from tests.llama.layers import TINY, compare, new_model

(INTERPRETED,) = cases("cpu", "triton", "fp16")
EVERY = [INTERPRETED, *(case for impl in ("cuda", "triton") for case in cases("cuda", impl, "bf16", "fp16", "fp32"))]
SIZES = (1, 8), (5, 576), (3, 1001), (300, 64), (2, 4096), (3, 16384)


def operator(case, name):
    return getattr(torch.ops.gpt2block, f"{case.impl}_{name}")


def arguments(case, name, rows, size):
    x, other = case.normal(2, rows, 2 * size).chunk(2, -1)  # strided, as from one GEMM
    if name == "add_rms_norm":
        return x, other, case.normal(size, seed=1), 1e-5
    if name == "swiglu":
        return 4 * x, other
    if name == "masked_softmax":
        mask = case.normal(2, 1, 1, size, seed=1) > -1
        return torch.stack([x, other], 1), mask.index_fill(3, torch.tensor(0, device=x.device), True), 3.0
    half = {8: 4, 576: 32, 1001: 5, 64: 48}.get(size, 64)
    q, k, _ = case.normal(2, rows, 9, 2 * half).split([5, 2, 2], 2)
    positions = (case.normal(2, rows, seed=1).float().abs() * 30_000).int()
    return q, k, positions, 10_000 ** -(torch.arange(half, device=x.device) / half), 1.25


def check(case, name, args):
    """The angles stay in fp32, as Hugging Face's do."""
    wide = [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    wide[3:4] = args[3:4]
    results = operator(case, name)(*args), benchmark.NATIVE[name](*wide), benchmark.NATIVE[name](*args)
    if name == "masked_softmax":  # one key can hold most of a row, so each element is held to its own size
        return torch.testing.assert_close(results[0].double(), results[1], rtol=2 * ROUNDING[case.dtype], atol=2**-24)
    for each_result in zip(*map(benchmark.as_tuple, results), strict=True):
        compare(*(result.flatten(0, -2) for result in each_result), case)


@pytest.mark.parametrize("name", benchmark.NATIVE)
@each(EVERY)
def test_an_operator_is_right_at_any_size(case, name):
    for rows, size in SIZES if case.on_gpu else SIZES[:3]:
        check(case, name, arguments(case, name, rows, size))
    for keys in (20_001, 32_768) if case.on_gpu and name == "masked_softmax" else ():
        check(case, name, arguments(case, name, 2, keys))


@pytest.mark.parametrize("name", benchmark.NATIVE)
@each(EVERY)
def test_an_operator_passes_opcheck_and_is_one_graph_for_any_length(case, name):
    assert set(torch.library.opcheck(operator(case, name), arguments(case, name, 3, 64)).values()) == {"SUCCESS"}
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args: operator(case, name)(*args), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, stance in ((7, "default"), (11, "fail_on_recompile")):
        args = arguments(case, name, rows, 64)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*args), operator(case, name)(*args), atol=0, rtol=0)


@pytest.mark.parametrize(("seq", "keys"), [(5, 5), (3, 16), (9, 7)])
@each(EVERY)
def test_the_softmax_hides_masked_nan_and_gives_zeros_without_a_key(case, seq, keys):
    scores, mask = case.normal(2, 3, seq, keys), (case.normal(keys, seq, seed=1) > 0).T
    visible = mask & torch.ones_like(mask).tril(keys - seq)
    want = scores.double().masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num(0)
    got = operator(case, "masked_softmax")(scores.masked_fill(~visible, torch.nan), mask, causal=True)
    torch.testing.assert_close(got, want.to(got.dtype))


def test_no_rows_give_no_rows():
    assert operator(INTERPRETED, "swiglu")(*arguments(INTERPRETED, "swiglu", 0, 8)).shape == (2, 0, 8)


def test_wrong_arguments_say_what_was_expected():
    ops, (q, k, positions, inv_freq, _) = torch.ops.gpt2block, arguments(INTERPRETED, "rope", 3, 8)
    with pytest.raises(ValueError, match=r"positions must be \(2, 3\) torch.int32"):
        ops.triton_rope(q, k, positions.long(), inv_freq)
    with pytest.raises(ValueError, match=r"up must be \(2, 3, 5, 8\)"):
        ops.triton_swiglu(q, k)
    with pytest.raises(ValueError, match=r"mask must be \(2, 3, 5, 8\) torch.bool"):
        ops.triton_masked_softmax(q, k > 0)
    with pytest.raises(ValueError, match=r"scores must be \(batch, heads, seq, keys\)"):
        ops.triton_masked_softmax(q[0])
    with pytest.raises(Unsupported, match="keys up to 32,768"):
        ops.triton_masked_softmax(q.new_zeros(1, 1, 1, 32769))
    with pytest.raises(Unsupported, match="need an NVIDIA GPU"):
        ops.cuda_swiglu(q, q)


def test_the_benchmark_times_right_operators_and_gives_a_wrong_one_no_figure():
    for name, _, args in benchmark.cases(2, "cpu"):
        assert [row[0] for row in benchmark.measure_operator(name, args, {"native": benchmark.NATIVE[name]})] == [
            "native"
        ]
    with pytest.raises(SystemExit, match="No figure"):
        next(benchmark.measure_operator(name, args, {"wrong": lambda scores, mask, scale: scores.softmax(-1)}))


def test_the_benchmarks_model_is_hugging_faces(monkeypatch):
    monkeypatch.setattr(benchmark, "PROMPT", 9)
    model = new_model(TINY[0], layers=2, dtype="bf16")
    assert len(list(benchmark.model_rows(model, benchmark.NATIVE))) == 8
    with pytest.raises(SystemExit, match="swiglu"):
        list(benchmark.model_rows(model, {**benchmark.NATIVE, "swiglu": lambda gate, up: benchmark.swiglu(up, gate)}))
