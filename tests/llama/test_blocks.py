"""Every implementation of the Llama block, against Hugging Face in float64."""

import random

import pytest
import torch

import gpt2block
from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import STAGES
from gpt2block.impls._llama import cuda, fused
from tests.impls.cases import cases, each, either_mask
from tests.impls.masked import counts, same_bits
from tests.impls.reference import spec_of, weights_of
from tests.llama.layers import (
    FUSED,
    NATIVE,
    ON_BLACKWELL,
    ON_CPU,
    ONE_B,
    PORTABLE,
    QUANTISED,
    QWEN2,
    QWEN3,
    SMOL,
    TINY,
    WIDE_MLP,
    Shape,
    block_of,
    check_block,
    models,
    new_model,
)


def every(*pairs):
    """Each pair has cases and shapes."""
    params = [
        pytest.param(case, shape, id=f"{case}-{shape}", marks=case.marks)
        for selection, shapes in pairs
        for shape in shapes
        for case in selection
    ]
    return pytest.mark.parametrize(("case", "shape"), params)


every_case = every(
    (ON_CPU, TINY),
    (NATIVE, (SMOL, ONE_B, QWEN2, QWEN3)),
    ([*PORTABLE, *QUANTISED, *ON_BLACKWELL], (SMOL, QWEN2)),
    ([*NATIVE[::2], *PORTABLE[:4]], TINY[2:]),
)


@either_mask
@every_case
def test_a_prompt(case, shape, causal):
    for batch, seq in ((1, 1), (2, 7), (3, 150), (1, 1024)) if case.on_gpu else ((2, 7),):
        check_block(case, shape, seq, [0] * batch, causal=causal)


@every_case
def test_tokens_behind_a_cache_with_padding(case, shape):
    check_block(case, shape, 1, [9, 0, 20], capacity=21, start=[3, 0, 0])
    check_block(case, shape, 5, [0, 11], capacity=19, start=[2, 4])
    check_block(case, shape, 6, [0, 0], start=[0, 4])
    if case.on_gpu:
        check_block(case, shape, 1, [1023], capacity=1024)
        check_block(case, shape, 140, [300, 0], capacity=500, start=[130, 17])


@every_case
def test_given_positions_even_far_ones(case, shape):
    check_block(case, shape, 3, [0, 0], positions=counts(case, [[5, 1, 2], [8000, 8001, 7]]))
    check_block(case, shape, 1, [4, 2], capacity=6, positions=counts(case, [[1], [70]]))


@every(([FUSED], (SMOL, ONE_B, QWEN2, QWEN3)), (ON_BLACKWELL[:1], (QWEN2,)))
def test_random_batches_caches_and_padding(case, shape):
    draw = random.Random(0)
    for _ in range(25):
        batch, seq = draw.choice([1, 2, 3, 8, 9, 16, 17, 40]), draw.choice([1, 1, 1, 2, 8, 9, 65, 129])
        capacity = seq + draw.choice([0, 1, 15, 127, 700, 2500])
        past = [draw.choice([0, capacity - seq, draw.randint(0, capacity - seq)]) for _ in range(batch)]
        start = [draw.choice([0, draw.randint(0, first + seq - 1)]) for first in past]
        check_block(case, shape, seq, past, capacity, start=start, causal=draw.random() < 0.8)


@every(([FUSED], [Shape("llama", 64 * heads, heads, kv, 64, 192) for heads, kv in ((2, 2), (8, 1), (11, 1), (32, 2))]))
def test_any_ratio_of_heads(case, shape):
    for seq, past in ((1, [300, 7]), (3, [300, 7]), (130, [0, 100])):
        check_block(case, shape, seq, past, capacity=320)


@every((NATIVE[:2], [WIDE_MLP]))
def test_few_rows_on_a_wide_mlp(case, shape):
    for rows in (1, 7, 16):
        check_block(case, shape, 1, [40] * rows, capacity=48)


@pytest.mark.parametrize("stage", STAGES)
@every(([FUSED], (SMOL, QWEN3)), (cases("cpu", "triton", "fp32"), TINY[:1]))
def test_any_stage_can_be_swapped(case, shape, stage):
    block = case.build(models(shape, case.dtype, case.device)[0].layers[0], **{stage: "eager"})
    assert block.stages[stage] == "eager"
    check_block(case, shape, 5, [3, 11], capacity=19, block=block)


@every(([FUSED], (SMOL, ONE_B)))
def test_a_graph_follows_the_cache_and_gives_the_same_bits(case, shape):
    block, x, past = block_of(case, shape), case.normal(1, 1, shape.width), counts(case, [0])
    kv = tuple(case.normal(1, shape.kv_heads, 600, shape.head_dim, seed=seed) for seed in (1, 2))
    block(x, kv=kv, past=past)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = block(block(x, kv=kv, past=past), kv=kv, past=past + 1)
    for filled in (5, 598):
        past.fill_(filled)
        graph.replay()
        assert same_bits(out, block(block(x, kv=kv, past=past), kv=kv, past=past + 1))


@every((NATIVE[::2], (ONE_B,)), (cases("cpu", "triton", "fp32"), TINY[:1]))
def test_packing_adds_one_copy_and_the_original_can_be_dropped(case, shape):
    def held(tensors):
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    layer = new_model(shape, dtype=case.dtype, device=case.device).model.layers[0]
    original = held(layer.parameters())
    if case.on_gpu:
        assert held(case.build(layer).plan.packed.tensors) < 1.01 * original
    block = case.build(layer, keep_weights=False)
    assert held(layer.parameters()) < 0.02 * original
    check_block(case, shape, 5, [3, 11], capacity=19, block=block)
    with pytest.raises(UsageError, match="keep_weights=False"):
        layer.state_dict()


def test_kernels_that_read_the_originals_refuse_to_drop_them():
    layer = new_model(TINY[0]).model.layers[0]
    with pytest.raises(Unsupported, match="eager's qkv on a CPU reads the originals"):
        gpt2block.from_hf(layer, "eager", keep_weights=False)
    assert layer.mlp.up_proj.weight.isfinite().all()


@each(cases("cpu", "compile", "fp32") + cases("cuda", "compile", "bf16"))
def test_under_torch_compile(case):
    check_block(case, TINY[2], 5, [0, 0])


def test_fused_packs_partners_side_by_side(monkeypatch):
    layer = new_model(shape := Shape("qwen2", 128, 2, 1, 64, 64)).model.layers[0]
    monkeypatch.setattr(fused.Fusions, "fold", lambda self, stage, norm_weight, weight, bias, spec: (weight, bias))
    fusions = fused.Fusions("fused", cuda.IMPL, None, lambda *_: cuda.Layer(None, None, None))
    weight, bias = fusions.pack_qkv(weights_of(layer), spec_of(layer))["qkv"]
    keys = slice(shape.heads * 64, (shape.heads + 1) * 64)
    assert torch.equal(weight[keys][1::2], layer.self_attn.k_proj.weight[32:])
    assert torch.equal(bias[keys][::2], layer.self_attn.k_proj.bias[:32])
    assert torch.equal(fusions.pack_mlp(weights_of(layer), spec_of(layer))["mlp"][0][1::2], layer.mlp.up_proj.weight)


def test_wrong_positions_say_what_was_expected():
    case = ON_CPU[0]
    with pytest.raises(UsageError, match=r"positions= takes a \(1, 3\) torch.int32"):
        block_of(case, TINY[0])(case.normal(1, 3, TINY[0].width), positions=torch.arange(3)[None])
    with pytest.raises(UsageError, match="gpt2 blocks do not have"):
        case.block()(case.normal(1, 1, case.width), positions=counts(case, [[0]]))


@pytest.mark.parametrize(
    ("shape", "options", "said"),
    [
        (TINY[1], {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, "sliding_window=4"),
        (TINY[0], {"hidden_act": "gelu"}, "hidden_act=gelu"),
        (TINY[0], {"mlp_bias": True}, "mlp_bias"),
        (TINY[0], {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type=dynamic"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(shape, options, said):
    with pytest.raises(Unsupported, match=said):
        gpt2block.from_hf(new_model(shape, **options).model.layers[0])
