"""Users' own fusions of two steps, in Python: their verdicts, their plans, and `from_hf` and `patch`."""

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gpt2block
from gpt2block.core.family import FUSIONS
from gpt2block.core.fusions import identifier
from gpt2block.families import gpt2
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.models.from_hf import build_block
from gpt2block.results.job import Model
from gpt2block.user_kernels.starters import starter
from tests.compatibility.commands import tiny_model

RAGGED = Model("random", GPT2Architecture(40, 2))
WITH_LENGTHS = """
def attention_proj(q, k, v, causal, scale, weight, bias, residual, *, start=None, length=None):
    heads = eager.attention(q, k, v, causal, scale, start=start, length=length)
    return eager.proj(heads.reshape(residual.shape), weight, bias, residual)
"""
FOLDED = """
def pack_layernorm_qkv(norm_weight, norm_bias, weight, bias):
    return norm_weight[:, None] * weight, norm_bias @ weight + bias

def layernorm_qkv(x, norm_weight, norm_bias, eps, weight, bias, packed, gain=2):
    return gain * torch.addmm(packed[1], F.layer_norm(x, x.shape[1:], eps=eps), packed[0])
"""
PAIR = "return layernorm(residual, norm_weight, norm_bias, eps), residual"


def saved(key, name=None):
    Path(name := name or f"{identifier(key)}.py").write_text(starter(key, "torch"))
    return name


def test_the_signatures_are_those_of_the_contract():
    contract = (Path(__file__).parents[2] / "docs/reference/contract.md").read_text()
    for signature in map(gpt2.FAMILY.signature, FUSIONS):
        assert f"\n{signature.function}({', '.join(signature.arguments)})" in contract


@pytest.mark.parametrize("lang", ["torch", "triton"])
@pytest.mark.parametrize("key", FUSIONS)
def test_a_starter_is_right_as_one_span(key, lang, write_kernel, make_job, run_here):
    variant = write_kernel(key, starter(key, lang), preamble="")
    thorough = lang == "torch"
    job = make_job(variant, model=RAGGED, seq=9, thorough=thorough, trials="all" if thorough else "shape")
    run = run_here(job)["mine.py"]
    assert run.verdict == "pass", run.reason
    assert [span.steps for span in run.spans if span.ran_by == "mine.py" and span.check] == [FUSIONS[key]]


@pytest.mark.gpu
@pytest.mark.parametrize("lang", ["triton", "cuda"])
@pytest.mark.parametrize("keys", [("layernorm+qkv", "attention+proj", "layernorm+mlp"), ("proj+layernorm",)], ids=str)
def test_the_starters_are_right_and_timed_on_a_gpu(keys, lang, write_kernel, make_job, run_here):
    suffix = ".cu" if lang == "cuda" else ".py"
    variants = [write_kernel(key, starter(key, lang), identifier(key) + suffix, preamble="") for key in keys]
    variant = replace(variants[0], swaps={key: file for one in variants for key, file in one.swaps.items()})
    run = run_here(make_job(variant, gpu=True, dtype="bf16", timed=True))[variant.name]
    assert (run.verdict, run.timing) == ("pass", "graph"), run.reason
    assert [span.steps for span in run.spans if span.ran_by != "eager" and span.time] == [FUSIONS[key] for key in keys]


@pytest.mark.hopper
@pytest.mark.parametrize("impl", ["fused", "libs"])
def test_a_fusion_runs_among_the_fast_kernels_with_a_cache(impl, write_kernel, make_job, run_here):
    job = make_job(write_kernel("attention+proj", WITH_LENGTHS, impl=impl), gpu=True, dtype="bf16", batch=2, seq=1)
    run = run_here(replace(job, case=replace(job.case, context=40, padding=0.25), timed=True))["mine.py"]
    assert (run.verdict, run.timing) == ("pass", "graph"), run.reason


@pytest.mark.parametrize(
    ("key", "old", "new", "reason"),
    [
        ("layernorm+qkv", "norm_bias, eps), weight", "0 * norm_bias, eps), weight", "error is"),
        ("attention+proj", "attention(q, k, v, causal, scale).", "attention(q, k, v, False, scale).", "error is"),
        (
            "attention+proj",
            "weight, bias, residual)\n",
            "weight, bias, residual).view(q.shape)\n",
            "must have (24, 128)",
        ),
        ("proj+layernorm", PAIR, f"{PAIR} + 0.01", "error is"),
        ("proj+layernorm", PAIR, PAIR.removesuffix(", residual"), "must return a pair"),
        ("proj+layernorm", "residual = proj(x, weight, bias, residual)", "residual += x @ weight + bias", "its input"),
        ("layernorm+mlp", "out_bias, x)", "out_bias, torch.empty_like(x))", "NaN"),
    ],
)
def test_a_wrong_fusion_is_blamed_by_name(key, old, new, reason, verdict_on):
    text = starter(key, "torch")
    assert text.count(old) == 1
    run = verdict_on(key, text.replace(old, new))
    assert (run.verdict, run.failed_stage) == ("fail", key)
    assert reason in run.reason


@pytest.mark.parametrize("case", [{"padding": 0.3}, {"context": 7}, {"context": 7, "padding": 0.3, "seq": 1}], ids=str)
def test_attention_proj_serves_padding_and_a_cache_only_with_lengths(case, write_kernel, make_job, run_here):
    plain = write_kernel("attention+proj", starter("attention+proj", "torch"), "plain.py")
    job = make_job(write_kernel("attention+proj", WITH_LENGTHS), plain, model=RAGGED, batch=2, seq=5, thorough=True)
    runs = run_here(replace(job, case=replace(job.case, **case)))
    assert runs["mine.py"].verdict == "pass", runs["mine.py"].reason
    assert runs["plain.py"].verdict == "unsupported"
    assert "attention+proj=plain.py takes no sequence lengths" in runs["plain.py"].reason


def test_attention_proj_follows_right_padding_and_a_full_cache(source, write_kernel):
    write_kernel("attention+proj", WITH_LENGTHS)
    x, kv = torch.randn(3, 4, 64), torch.randn(2, 3, 2, 8, 32)
    counts = {name: torch.tensor(rows).int() for name, rows in {"past": [2, 0, 6], "length": [4, 4, 8]}.items()}
    blocks = gpt2block.from_hf(source, "eager", attention_proj="mine.py"), gpt2block.from_hf(source, "eager")
    got, expected = (block(x, kv=tuple(kv.clone()), **counts) for block in blocks)
    assert got[2].isnan().all() and got[:2].isfinite().all()
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_a_fusion_gets_its_packed_weights_and_its_tunables(source, write_kernel):
    write_kernel("layernorm+qkv", FOLDED)
    x = torch.randn(2, 5, 64)
    block = gpt2block.from_hf(source, "eager", layernorm_qkv="mine.py", params={"layernorm+qkv": {"gain": 1}})
    torch.testing.assert_close(block(x), gpt2block.from_hf(source, "eager")(x), atol=1e-4, rtol=1e-4)
    assert (block.stages["layernorm"], block.stages["qkv"]) == ("mine.py+eager", "mine.py")
    with pytest.raises(ValueError, match=r"params\.layernorm\+qkv\.tile is not a tunable .* It has gain"):
        gpt2block.from_hf(source, "eager", layernorm_qkv="mine.py", params={"layernorm_qkv": {"tile": 1}})


def test_a_file_is_fused_only_under_the_fusions_key(source):
    file = saved("attention+proj")
    block = gpt2block.from_hf(source, "eager", attention=file, proj=file)
    assert [span.steps for span in block.plan.spans if span.from_file] == [("attention",), ("proj",)]


@pytest.mark.parametrize("impl", ["hf", "compile", "triton", "fused_triton"])
@pytest.mark.parametrize("key", FUSIONS)
def test_any_impl_covers_the_steps_around_a_fusion(key, impl, source):
    spans = gpt2block.from_hf(source, impl, **{key: saved(key)}).plan.spans
    assert [span.steps for span in spans if span.from_file] == [FUSIONS[key]]
    assert [step for span in spans for step in span.steps] == list(gpt2.PARAMETERS)


def test_a_profiler_sees_one_range_with_the_fusions_name(source, write_kernel):
    names = []
    variant = write_kernel("proj+layernorm", starter("proj+layernorm", "torch"))
    settings = {"causal": True, "open_range": lambda name: contextlib.nullcontext(names.append(name))}
    build_block(source, variant, None, **settings)(torch.randn(1, 3, 64))
    assert names == ["layernorm", "qkv", "attention", "proj+layernorm", "mlp"]


def test_a_patched_model_generates_through_three_fusions(write_kernel):
    write_kernel("attention+proj", WITH_LENGTHS)
    model, ids = tiny_model(n_embd=32, n_head=2, n_layer=2), torch.tensor([[3, 1, 4, 1, 5]])
    settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(ids, **settings)
    files = {identifier(key): saved(key) for key in ("layernorm+qkv", "layernorm+mlp")}
    gpt2block.patch(model, "eager", attention_proj="mine.py", **files)
    assert torch.equal(model.generate(ids, **settings), expected)
    assert "eager" not in str(model.transformer.h[0]._kernels.current().stages)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"attention_proj": "f.py", "proj_layernorm": "f.py"},
            r"attention\+proj=f.py and proj\+layernorm=f.py overlap",
        ),
        ({"layernorm_qkv": "f.py", "qkv": "triton"}, r"layernorm\+qkv=f.py and qkv=triton overlap: both would run qkv"),
        ({"layernorm_qkv": "f.py", "layernorm+qkv": "f.py"}, "given twice"),
        ({"layernorm_qkv": "fused"}, r"layernorm\+qkv=fused is not a .py or .cu file"),
        ({"layernorm_mlp": "f.py"}, r"no function layernorm_mlp.* can be used in .* layernorm\+qkv=f.py"),
        ({"layernorm_qkv": "f.py", "params": {"qkv": {"a": 1}}}, r"Use params\.layernorm\+qkv\.NAME"),
        ({"params": {"layernorm+qkv": {"a": 1}}}, r"Add layernorm\+qkv=FILE"),
    ],
)
def test_from_hf_refuses(arguments, message, source):
    saved("layernorm+qkv", "f.py")
    with pytest.raises(ValueError, match=message):
        gpt2block.from_hf(source, "eager", **arguments)
