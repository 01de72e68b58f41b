"""Each stage function alone, against float64. The ladder's rungs take the tests that any kernel must pass."""

import pytest
import torch

from gpt2block.core.family import STAGES
from gpt2block.impls import eager
from tests.impls.cases import STAGED, each, each_stage, either_mask, rungs
from tests.impls.reference import EPS, OUTLIERS, assert_right, constant_row_slack, parameters

ROW_STAGES = [stage for stage in STAGES if stage != "attention"]
ATTENTIONS = STAGED + rungs("attention")
LAYERNORMS = STAGED + rungs("layernorm")


def arguments(case, stage, rows):
    """Ordinary arguments for a stage, in the order that it takes them."""
    if stage == "attention":
        return [*heads(case, 1, rows), True, 0.125]
    w = parameters(case.source())
    x, residual = case.normal(rows, case.width), case.normal(rows, case.width, seed=1)
    rest = {"layernorm": [*w[0:2], EPS], "qkv": w[2:4], "proj": [*w[4:6], residual], "mlp": [*w[8:], residual]}
    return [x, *rest[stage]]


def heads(case, batch, seq, head_dim=64):
    """q, k and v as the block passes them: views of one GEMM's output, with peaked scores."""
    return (1.5 * case.normal(batch, seq, 3, case.width // head_dim, head_dim)).unbind(2)


def check(case, stage, args, head_dim=64, **options):
    got = case.run_stage(stage, *args, head_dim=head_dim)
    residual = args[-1] if stage in ("proj", "mlp") else None
    assert_right(got, getattr(eager, stage), args, case.matmul, residual=residual, **options)


@each_stage(ROW_STAGES, STAGED)
def test_any_number_of_rows(case, stage):
    for rows in (1, 15, 129, 1023, 4096) if case.on_gpu else (1, 129):
        check(case, stage, arguments(case, stage, rows))


@either_mask
@each(ATTENTIONS)
def test_attention_at_any_length(case, causal):
    shapes = [(1, 1), (3, 17), (1, 129)]
    if case.on_gpu:
        shapes += [(1, 15), (3, 127), (1, 1023), (1, 4096)]
    for batch, seq in shapes:
        check(case, "attention", [*heads(case, batch, seq), causal, 0.125])


@either_mask
@each(STAGED)
def test_attention_with_heads_of_128(case, causal):
    check(case, "attention", [*heads(case, 2, 129, 128), causal, 128**-0.5], head_dim=128)


@pytest.mark.parametrize("scale", [1.0, 0.125 / 12])
@each(ATTENTIONS)
def test_attention_uses_the_scale_it_is_given(case, scale):
    q, k, v = heads(case, 1, 129)
    check(case, "attention", [q / 4, k, v, True, scale])


@each(ATTENTIONS)
def test_attention_takes_three_different_layouts(case):
    q, k, v = heads(case, 3, 17)
    heads_first = k.transpose(1, 2).contiguous().transpose(1, 2)  # as in a key-value cache
    check(case, "attention", [q.contiguous(), heads_first, v, True, 0.125])


@either_mask
@pytest.mark.parametrize("score", [-88, 88])
@each(ATTENTIONS)
def test_scores_whose_exponential_leaves_fp32(case, score, causal):
    q, k, v = (tensor / 4 for tensor in heads(case, 1, 129))
    q[..., 0], k[..., 0] = 32, score / 4
    check(case, "attention", [q, k, v, causal, 0.125], limits=OUTLIERS)


@either_mask
@each(STAGED)
def test_one_key_far_above_the_others_in_any_block(case, causal):
    """Around what fp16, bf16 and fp32 probabilities can hold, for a kernel that keeps an earlier block's maximum."""
    for batch, position in ((1, 0), (1, 300), (1, 600), (8, 0), (8, 300)) if case.on_gpu else ((1, 0), (1, 140)):
        q, k, v = (tensor / 4 for tensor in heads(case, batch, 641 if case.on_gpu else 150))
        leads = torch.tensor([-200, 0, 5, 10, 10.5, 11, 12, 20, 21, 22, 87, 90, 200])
        q[..., 0], k[..., 0] = leads.repeat(50)[: q.shape[1], None], 0
        k[:, position, :, 0], k[:, position + 1 :: 200, :, 0] = 8, 4
        check(case, "attention", [q, k, v, causal, 0.125], limits=OUTLIERS)


@pytest.mark.parametrize("batch", [1, 8])
@each([case for case in STAGED if case.on_gpu])
def test_a_query_with_huge_scores_changes_no_other_row(case, batch):
    q, k, v = heads(case, batch, 1000)
    before = case.run_stage("attention", q, k, v, True, 0.125)
    q[:, 995] *= 100
    after = case.run_stage("attention", q, k, v, True, 0.125)
    assert (before != after).flatten(2).any(2).any(0).nonzero().flatten().tolist() == [995]


@either_mask
@each(ATTENTIONS)
def test_attention_reads_nothing_of_the_next_sequence(case, causal):
    q, k, v = heads(case, 2, 17)
    for tensor in (q, k, v):
        tensor[1] = float("nan")  # a key past the end that is masked by a probability of zero would still spread this
    got = case.run_stage("attention", q, k, v, causal, 0.125)
    assert_right(got[:1], eager.attention, [q[:1], k[:1], v[:1], causal, 0.125], case.matmul)


@each(STAGED + rungs("mlp"))
def test_gelu_far_from_zero(case):
    x, fc_weight, fc_bias, *rest = arguments(case, "mlp", 17)
    extremes = fc_bias.new_tensor([11, -11, 63, -63]).repeat(len(fc_bias) // 4)
    check(case, "mlp", [x, fc_weight / 8, extremes, *rest])


@each_stage(ROW_STAGES, STAGED)
def test_a_channel_at_3000(case, stage):
    args = arguments(case, stage, 17)
    args[0][::2, 5] = 3000
    check(case, stage, args, limits=OUTLIERS)


@each(LAYERNORMS)
def test_layernorm_of_rows_with_a_mean_of_ten_deviations(case):
    x, *rest = arguments(case, "layernorm", 17)
    check(case, "layernorm", [x + 10, *rest])


@pytest.mark.parametrize("eps", [1e-5, 1e-3])
@each(LAYERNORMS)
def test_layernorm_of_rows_as_small_as_eps(case, eps):
    x, weight, bias, _ = arguments(case, "layernorm", 17)
    check(case, "layernorm", [x / 256, weight, bias, eps])


@each(STAGED)
def test_layernorm_on_either_side_of_the_widths_that_fit_in_registers(case):
    for width in (8, 760, 776, 1024, 1032, 1800):
        x, weight, bias = case.normal(9, width) + 1, *case.normal(2, width, seed=1)
        check(case, "layernorm", [x, weight, bias, EPS])


@each(LAYERNORMS)
def test_layernorm_of_constant_rows(case):
    x, *rest = arguments(case, "layernorm", 4)
    x[:] = x.new_tensor([0, 1, -3, 0.1])[:, None]
    check(case, "layernorm", [x, *rest], slack=constant_row_slack(x))


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def stepped(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@each_stage(STAGES, [case for case in STAGED if case.impl != "libs"])  # a library's strides are PyTorch's business
def test_every_argument_transposed_stepped_or_offset(case, stage):
    args = arguments(case, stage, 17)
    want = case.run_stage(stage, *args)
    for layout in (transposed, stepped, offset):
        got = case.run_stage(stage, *(layout(arg) if torch.is_tensor(arg) else arg for arg in args))
        assert torch.equal(got, want), layout.__name__


@each_stage(STAGES, STAGED)
def test_arguments_are_left_alone_and_results_repeat(case, stage):
    args = arguments(case, stage, 129 if case.on_gpu else 17)
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    before = [tensor.clone() for tensor in tensors]
    first, second = case.run_stage(stage, *args), case.run_stage(stage, *args)
    assert torch.equal(first, second)
    assert first.data_ptr() not in [tensor.data_ptr() for tensor in (second, *tensors)]
    assert all(map(torch.equal, tensors, before))
