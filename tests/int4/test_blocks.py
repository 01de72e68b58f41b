"""Blocks and models under `weights=int4`, and their verdict."""

import copy
import json
import random
from dataclasses import replace

import pytest
import torch

import gpt2block
from gpt2block.cli.main import main
from gpt2block.core.errors import UsageError
from gpt2block.core.precision import torch_dtype
from gpt2block.models.checkpoints.locate import random_model
from gpt2block.results.job import Variant
from gpt2block.user_kernels.files import locate
from gpt2block.verify.quantised import round_to_int4
from tests.impls.cases import Case, cases, each
from tests.impls.reference import assert_right
from tests.llama.layers import ONE_B, QWEN2, QWEN3, SMOL, TINY, WIDE_MLP, new_model

ON_CPU = [*cases("cpu", "eager", "bf16"), *cases("cpu", "triton", "fp16"), *cases("cpu", "fused", "fp16")]
OURS = [
    Case(impl, dtype, dtype, "cuda", hopper=True)
    for impl, dtype in (("fused", "bf16"), ("fused", "fp16"), ("cuda", "bf16"))
]
EVERY = [*ON_CPU, *OURS, *cases("cuda", "triton", "bf16"), *cases("cuda", "libs", "bf16")]
KERNEL = """
import gpt2block.ops, torch

def pack_proj(weight, bias):
    codes, zeros, scales = torch.ops.gpt2block.int4_quantise(weight.T)
    return codes[:, ::2] | codes[:, 1::2] << 4, zeros, scales

def proj(x, weight, bias, residual, packed):
    pairs, zeros, scales = packed
    codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
    group = torch.arange(codes.shape[1]) // 128
    return residual + torch.addmm(bias, x, ((codes.to(x.dtype) - zeros[:, group]) * scales[:, group]).T)
"""
MISTAKES = {
    "swapped nibbles": ("pairs & 15, pairs >> 4", "pairs >> 4, pairs & 15"),
    "a wrong zero point": ("zeros[:, group]", "8"),
    "a scale from the wrong group": ("scales[:, group]", "scales[:, 0 * group]"),
    "the original weights": ("((codes.to(x.dtype) - zeros[:, group]) * scales[:, group]).T", "weight"),
}


def source_of(case, shape):
    return (
        case.source(shape)
        if isinstance(shape, int)
        else new_model(shape, dtype=case.dtype, device=case.device).model.layers[0]
    )


def check_on_dequantised_weights(case, source, lengths, size=1):
    round_to_int4(torch_dtype(case.dtype), rounded := copy.deepcopy(source))
    block, peer = gpt2block.from_hf(source, case.impl, weights="int4"), gpt2block.from_hf(rounded, "hf")
    exact = gpt2block.from_hf(copy.deepcopy(rounded).float(), "hf")
    for seq in lengths:
        x = size * case.normal(1, seq, block.plan.spec.width)
        results = {None: exact(x.float()).double(), case.dtype: peer(x)}
        assert_right(block(x), lambda matmul=None, results=results: results[matmul], (), case.dtype, residual=x)


@each(EVERY)
def test_a_block_is_hugging_faces_on_the_dequantised_weights(case):
    draw = random.Random(0)
    for shape in (768, 1600, SMOL, ONE_B, WIDE_MLP, QWEN2, QWEN3) if case.on_gpu else (192, *TINY[1:]):
        lengths = (1, 5, 16, draw.randint(17, 64), draw.randint(65, 300), 1024) if case.on_gpu else (5,)
        check_on_dequantised_weights(case, source_of(case, shape), lengths)


@each([OURS[1]])
def test_activations_times_a_norms_weight_may_pass_the_range_of_fp16(case):
    source = source_of(case, SMOL)
    source.post_attention_layernorm.weight[::50] = 12
    check_on_dequantised_weights(case, source, (1, 16, 1024), size=4000)


@each([ON_CPU[1], OURS[0]])
def test_with_the_originals_dropped_a_block_takes_at_most_28_percent(case):
    source = source_of(case, SMOL)
    original = sum(parameter.nbytes for parameter in source.parameters())
    block = gpt2block.from_hf(source, case.impl, weights="int4", keep_weights=False)
    held = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for t in (*block.plan.packed.tensors, *source.parameters())
    }
    assert sum(held.values()) <= 0.28 * original


@each([ON_CPU[0], OURS[0]])
def test_a_patched_model_chooses_the_dequantised_models_tokens(case):
    model = new_model(SMOL if case.on_gpu else TINY[0], layers=2, dtype=case.dtype, device=case.device)
    exact = copy.deepcopy(model).float()
    for layer in exact.model.layers:
        round_to_int4(model.dtype, layer)
    prompt = torch.arange(3, 12, device=case.device)[None]
    text = gpt2block.patch(model, case.impl, weights="int4").generate(prompt, max_new_tokens=12, eos_token_id=None)
    logits = exact(text[:, :-1]).logits[0, -12:]
    assert (logits.amax(1) - logits.gather(1, text[0, -12:, None])[:, 0]).max() < 0.1


@pytest.mark.parametrize("mistake", [None, *MISTAKES])
def test_a_users_kernel_passes_unless_it_makes_a_usual_mistake(mistake, tmp_path, make_job, run_here):
    (file := tmp_path / "mine.py").write_text(KERNEL.replace(*MISTAKES[mistake]) if mistake else KERNEL)
    variant = Variant("mine", "eager", {"proj": locate("proj", str(file))})
    run = run_here(make_job(variant, dtype="bf16", matmul="int4", model=random_model(192, 3), seq=9))["mine"]
    assert (run.verdict, run.failed_stage) == (("fail", "proj") if mistake else ("pass", None)), run.reason
    assert 0.05 < run.format_error < 0.5


@pytest.mark.hopper
@pytest.mark.parametrize(("family", "seq", "context"), [("gpt2", 300, 0), ("llama", 1, 500), ("qwen3", 40, 0)])
def test_every_implementation_is_verified_and_timed_on_a_card(family, seq, context, make_job, run_here):
    options = {"model": random_model(576, 9, family), "dtype": "bf16", "matmul": "int4", "thorough": not context}
    job = make_job("fused", "cuda", "triton", "libs", batch=2, seq=seq, gpu=True, timed=True, **options)
    runs = run_here(replace(job, case=replace(job.case, context=context)))
    assert {(run.verdict, run.timing) for run in runs.values()} == {("pass", "graph")}, [
        run.reason for run in runs.values()
    ]


def test_the_key_reaches_the_heading_and_shows_the_formats_error(tmp_path, capsys):
    assert main(f"family=llama width=64 seq=9 weights=int4 gpu=cpu out={tmp_path}".split()) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("bf16 with weights=int4", "hf in 16 bits", "int4 itself moves"))


@pytest.mark.parametrize(
    "keys",
    [
        "width=64 seq=9",
        "family=llama width=64 seq=1 context=20 page_size=4 kv_dtype=fp8",
        "width=64 seq=9 task=verify layer=all",
    ],
)
def test_baselines_in_16_bits_pass(keys, tmp_path):
    command = f"{keys} weights=int4 dtype=fp16 model=random gpu=cpu vs=[hf,{{matmul:fp16}}] out={tmp_path}"
    assert main(command.split()) == 0
    runs = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert {run["name"]: run["reason"] for run in runs} == dict.fromkeys(["eager", "hf in 16 bits", "eager in 16 bits"])


def test_a_file_that_does_not_quantise_is_told_to(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text("def qkv(x, weight, bias):\n    return x @ weight + bias\n")
    assert main([f"qkv={file}", f"out={tmp_path / 'out'}", *["width=64", "seq=9", "weights=int4", "gpu=cpu"]]) == 1
    assert "int4_quantise" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("weights=int8", "int4"),
        ("weights=int4 dtype=fp32", "does not go with dtype=fp32"),
        ("weights=int4 matmul=fp8", "does not go with matmul=fp8"),
        ("matmul=int4", "Use weights=int4"),
        ("weights=int4 workload=leetgpu dtype=fp16", "in every call"),
        ("weights=int4 task=ladder", "weights=int4 belongs to"),
    ],
)
def test_wrong_keys_are_refused_with_the_cause(command, said, capsys):
    assert main([*command.split(), "gpu=cpu", "model=random"]) == 2
    assert said in capsys.readouterr().err


def test_weights_that_are_not_finite_are_refused_by_name():
    source = source_of(ON_CPU[0], TINY[0])
    source.mlp.up_proj.weight[3, 4] = torch.inf
    with pytest.raises(UsageError, match=r"mlp\.up_proj\.weight has values that are not finite"):
        gpt2block.from_hf(source, weights="int4")
