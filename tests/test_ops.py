"""`torch.ops.gpt2block`. On a CPU, the Triton operators run in its interpreter."""

import pytest
import torch

import gpt2block.ops  # noqa: F401
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES
from gpt2block.impls import eager
from tests.impls.cases import FP8, cases, each
from tests.impls.reference import EPS, assert_block_right, assert_right, parameters

(INTERPRETED,) = cases("cpu", "triton", "fp32")
EVERY = [INTERPRETED, *cases("cuda", "triton", "bf16", "fp32-tf32"), *cases("cuda", "cuda", "bf16", "fp16", "fp32")]
EVERY += [case for case in FP8 if case.impl in ("cuda", "triton") and case.on_gpu]


def operator(case, stage):
    return getattr(torch.ops.gpt2block, f"{case.impl}_{stage}")


def arguments(case, stage):
    x, w = case.normal(5, case.width), parameters(case.source())
    heads = (*case.normal(1, 5, 3, 1, 64).unbind(2), True, 0.125)
    by_stage = (x, *w[0:2], EPS), (x, *w[2:4]), heads, (x, *w[4:6], -x), (x, *w[8:12], -x)
    return by_stage[STAGES.index(stage)]


@pytest.mark.parametrize("stage", STAGES)
@each(EVERY)
def test_an_operator_is_right_and_passes_opcheck(case, stage):
    args = arguments(case, stage)
    assert_right(operator(case, stage)(*args, matmul=case.matmul), getattr(eager, stage), args, case.matmul)
    assert set(torch.library.opcheck(operator(case, stage), args, {"matmul": case.matmul}).values()) == {"SUCCESS"}


@each(EVERY)
def test_attention_takes_lengths(case):
    q, k, v = (case.normal(1, count, 2, 64, seed=seed) for seed, count in enumerate((1, 9, 9)))
    start, length = (torch.tensor([count], dtype=torch.int32, device=case.device) for count in (2, 7))
    for keywords, valid in (({"start": start}, slice(2, 9)), ({"length": length}, slice(7))):
        got = operator(case, "attention")(q, k, v, True, 0.125, **keywords, matmul=case.matmul)
        assert_right(got, eager.attention, (q, k[:, valid], v[:, valid], False, 0.125), case.matmul)


@each(EVERY)
def test_a_block_of_operators_is_one_graph_for_any_length(case):
    layernorm, qkv, attention, proj, mlp = (operator(case, stage) for stage in STAGES)
    w, options = parameters(case.source()), {"matmul": case.matmul}

    @torch.compile(fullgraph=True, dynamic=True, backend="inductor" if case.on_gpu else "aot_eager")
    def block(x):
        q, k, v = qkv(layernorm(x, *w[0:2], EPS), *w[2:4], **options).view(1, len(x), 3, -1, 64).unbind(2)
        x = proj(attention(q, k, v, True, 0.125, **options).view(x.shape), *w[4:6], x, **options)
        return mlp(layernorm(x, *w[6:8], EPS), *w[8:12], x, **options)

    torch.compiler.reset()
    for seq, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = case.normal(1, seq, case.width)
        with torch.compiler.set_stance(stance):
            assert_block_right(block(x[0])[None], x, case.source(), case.matmul)


def test_no_rows_give_no_rows():
    x, *weights = arguments(INTERPRETED, "qkv")
    assert torch.ops.gpt2block.triton_qkv(x[:0], *weights).shape == (0, 3 * INTERPRETED.width)


def test_wrong_arguments_say_what_was_expected():
    ops, (x, weight, bias) = torch.ops.gpt2block, arguments(INTERPRETED, "qkv")
    q, k, v, *settings = arguments(INTERPRETED, "attention")
    with pytest.raises(ValueError, match=r"takes weight as \(width=128, 3\*width=384\) .* got \(384, 128\)"):
        ops.triton_qkv(x, weight.T, bias)
    with pytest.raises(ValueError, match=r"takes x as \(rows=128, width\)"):
        ops.triton_qkv(x[0], weight, bias)
    with pytest.raises(ValueError, match=r"takes bias as .*float32 on cpu, and got .*float16"):
        ops.triton_qkv(x, weight, bias.half())
    with pytest.raises(ValueError, match="matmul=bf16 does not go with dtype=fp32"):
        ops.triton_qkv(x, weight, bias, matmul="bf16")
    with pytest.raises(ValueError, match="as many keys as queries"):
        ops.triton_attention(q, k[:, :2], v[:, :2], *settings)
    with pytest.raises(ValueError, match=r"length= takes a \(1,\) torch.int32"):
        ops.triton_attention(q, k, v, *settings, length=torch.tensor([2]))
    with pytest.raises(Unsupported, match="cuda needs an NVIDIA GPU"):
        ops.cuda_qkv(x, weight, bias)
