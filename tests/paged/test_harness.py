"""The verdict, the starters and the keys of a paged cache."""

import json
from dataclasses import replace

import pytest

from gpt2block.cli.main import main
from gpt2block.core.family import STEPS
from gpt2block.models.checkpoints.locate import random_model
from gpt2block.results import roofline
from gpt2block.results.job import Variant
from gpt2block.user_kernels.files import locate
from gpt2block.user_kernels.starters import paged_starter

MODELS = {"gpt2": random_model(40, 2), "llama": random_model(48, 6, "llama", kv_heads=2, head_dim=16, inner=40)}
MISTAKES = {  # a right piece of the starter, and what stands in its place
    "ignores the table": ("pages.clamp(0, len(pool) - 1)", "1 + torch.arange(pages.numel()).view(pages.shape)"),
    "swaps the scales": ("(k_scale, v_scale) = q", "(v_scale, k_scale) = q"),
    "ignores the scales": ("kv_scales or (1, 1)", "(1, 1)"),
    "drops the last key": ("key < length[:, None]", "key < length[:, None] - 1"),
    "multiplies unused slots by zero": ("rows.where(valid[:, :, None, None], 0)", "rows * valid[:, :, None, None]"),
}


@pytest.fixture
def paged_job(make_job):
    def make(*variants, family="llama", kv_dtype=None, context=21, page_size=4, padding=0, **options):
        job = make_job(*variants, **{"model": MODELS[family], "dtype": "fp16", "batch": 2, "seq": 1} | options)
        case = replace(
            job.case, context=context, cache="paged", page_size=page_size, kv_dtype=kv_dtype, padding=padding
        )
        return replace(job, case=case)

    return make


@pytest.fixture
def verdict_on(tmp_path, monkeypatch, paged_job, run_here):
    monkeypatch.chdir(tmp_path)

    def run(text, name="mine.py", **options):
        (tmp_path / name).write_text(text)
        return run_here(paged_job(Variant(name, "eager", {"attention": locate("attention", name)}), **options))[name]

    return run


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
@pytest.mark.parametrize(("family", "seq", "padding"), [("llama", 1, 0), ("gpt2", 7, 0.3)])
def test_the_thorough_verdict_passes_and_shows_the_formats_error_apart(
    family, seq, padding, kv_dtype, paged_job, run_here
):
    dense = Variant("dense", "eager", dense=True)
    job = paged_job(
        "eager", "hf", dense, family=family, kv_dtype=kv_dtype, seq=seq, padding=padding, thorough=True, timed=True
    )
    runs = run_here(job)
    assert all(run.verdict == "pass" and run.time for run in runs.values()), [run.reason for run in runs.values()]
    assert 0.005 < runs["eager"].format_error < 0.1 if kv_dtype else runs["eager"].format_error is None


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
@pytest.mark.parametrize(
    ("lang", "gpu"),
    [
        ("torch", False),
        ("triton", False),
        *(pytest.param(lang, True, marks=pytest.mark.hopper) for lang in ("triton", "cuda")),
    ],
)
def test_a_starter_is_right(lang, gpu, kv_dtype, verdict_on):
    family, seq = ("llama", 1) if kv_dtype else ("gpt2", 2)
    name, options = (
        "mine.cu" if lang == "cuda" else "mine.py",
        {"gpu": gpu, "timed": gpu, "thorough": gpu or lang == "torch"},
    )
    run = verdict_on(
        paged_starter(lang, family), name, family=family, kv_dtype=kv_dtype, seq=seq, padding=0.3, **options
    )
    assert run.verdict == "pass", run.reason


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_usual_mistake_fails_in_attention(mistake, verdict_on):
    right, wrong = MISTAKES[mistake]
    text = paged_starter("torch", "llama")
    assert text.count(right) == 1
    run = verdict_on(text.replace(right, wrong), kv_dtype="fp8")
    assert (run.verdict, run.failed_stage) == ("fail", "attention")


def test_a_kernel_without_scales_is_not_given_fp8(verdict_on):
    run = verdict_on(paged_starter("torch", "llama").replace(", kv_scales=None", ""), kv_dtype="fp8")
    assert run.verdict == "unsupported" and "kv_scales=None" in run.reason


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("seq", "kv_dtype", "padding"), [(1, None, 0.3), (1, "fp8", 0), (150, None, 0), (20, "fp8", 0.3)]
)
def test_every_implementation_is_verified_and_timed_on_a_card(seq, kv_dtype, padding, paged_job, run_here):
    options = {
        "model": random_model(576, 9, "llama"),
        "dtype": "bf16",
        "gpu": True,
        "timed": True,
        "thorough": seq == 1,
    }
    variants = "fused", "cuda", "triton", Variant("libs", "libs", dense=True)
    runs = run_here(
        paged_job(*variants, seq=seq, kv_dtype=kv_dtype, padding=padding, context=500, page_size=16, **options)
    )
    assert {(run.verdict, run.timing) for run in runs.values()} == {("pass", "graph")}, [
        run.reason for run in runs.values()
    ]


def test_fp8_halves_the_caches_bytes(paged_job):
    plain, halved = (roofline.work(STEPS, (job := paged_job(kv_dtype=each)).case, job.model) for each in (None, "fp8"))
    assert plain.cache_bytes == 2 * halved.cache_bytes == 2 * 2 * 22 * 32 * 2


def test_the_keys_reach_the_heading_and_the_result(tmp_path, capsys):
    command = f"width=64 seq=1 context=9 page_size=2 kv_dtype=fp8 gpu=cpu vs=[{{page_size:0}}] out={tmp_path}"
    assert main(command.split()) == 0
    printed = capsys.readouterr().out
    assert (
        "after 9 cached in fp8 pages of 2" in printed
        and "on a dense cache" in printed
        and "fp8 cache itself" in printed
    )
    case = json.loads((tmp_path / "result.json").read_text())["case"]
    assert (case["cache"], case["page_size"], case["kv_dtype"]) == ("paged", 2, "fp8")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("workload=decode page_size=12", "no power of two"),
        ("page_size=16", "Add context="),
        ("workload=decode kv_dtype=fp8", "Add page_size=16"),
        ("workload=decode page_size=16 kv_dtype=int8", "kv_dtype=int8"),
        ("workload=decode page_size=16 kv_dtype=fp8 dtype=fp32", "dtype=fp32"),
        ("task=generate page_size=16", "page_size=16 belongs to"),
    ],
)
def test_wrong_keys_are_refused_with_the_cause(command, said, capsys):
    assert main([*command.split(), "gpu=cpu", "model=random"]) == 2
    assert said in capsys.readouterr().err
