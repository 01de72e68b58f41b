"""From a command to the jobs that it asks for."""

import importlib.util

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpt2block.cli import arguments, compose, schema
from gpt2block.core import registry
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.results.job import Case, Peak

H100 = ("NVIDIA H100 80GB HBM3", 90)


@pytest.fixture
def jobs(install_cards, prepared):
    def of(command, cards=(H100,)):
        install_cards(*cards)
        return prepared(command)

    return of


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("", ["fused", "libs"]),
        ("gpu=cpu", ["eager", "hf"]),
        ("impl=libs", ["libs"]),
        ("matmul=fp8", ["fused", "libs", "libs in 16 bits"]),
        ("matmul=fp8 gpu=cpu", ["eager", "hf in 16 bits"]),
        ("matmul=fp8 vs=[compile,triton,{matmul:bf16}]", ["fused", "compile in 16 bits", "triton", "fused in 16 bits"]),
        ("task=verify", ["fused"]),
        ("vs=none", ["fused"]),
        ("impl=eager attention=CUDA", ["eager attention=cuda", "eager", "libs"]),
        ("impl=eager vs=eager,libs", ["eager", "eager #2", "libs"]),
        ("vs=all", ["fused", "compile", "cuda", "eager", "hf", "libs", "triton"]),
        ("mlp=eager vs=[cuda,{mlp:fused,launch:chain}]", ["fused mlp=eager", "cuda", "fused launch=chain"]),
        ("params.qkv.tile=64 vs={params.qkv.tile:128}", ["fused qkv.tile=64", "fused qkv.tile=128"]),
    ],
)
def test_the_candidate_and_its_baselines(command, names, jobs):
    (job,) = jobs(command)
    assert [variant.name for variant in job.variants] == names


def test_a_file_for_the_block_and_an_impl_take_each_others_place_with_their_tunables(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    (job,) = jobs("mlp=eager params.qkv.tile=1 vs={block:mine.py}")
    assert [variant.name for variant in job.variants] == ["fused mlp=eager qkv.tile=1", "block=mine.py"]
    (job,) = jobs("block=mine.py params.block.tile=1 vs=[{impl:eager},{block:mine.py}]")
    assert [v.name for v in job.variants] == ["block=mine.py block.tile=1", "eager", "block=mine.py block.tile=1 #2"]


@pytest.mark.parametrize(
    ("command", "case"),
    [
        ("gpu=H100", Case(1, 1024, True, "bf16", "bf16")),
        ("gpu=cpu workload=short", Case(1, 128, True, "fp32", "fp32")),
        ("gpu=cpu dtype=bfloat16 causal=false", Case(1, 1024, False, "bf16", "bf16")),
        ("workload=batch dtype=float16 seq=5 +seq=7", Case(8, 7, True, "fp16", "fp16")),
        ("dtype=fp32 matmul=tf32 hydra.job.chdir=true", Case(1, 1024, True, "fp32", "tf32")),
    ],
)
def test_the_case(command, case, jobs):
    assert jobs(command)[0].case == case


@pytest.mark.parametrize(
    ("command", "warns"),
    [
        ("gpu=cpu impl=fused", True),
        ("gpu=cpu mlp=triton seq=8", True),
        ("gpu=cpu vs=fused_triton task=verify", True),
        ("gpu=cpu attention=in_triton.py", True),
        ("gpu=cpu impl=fused task=verify seq=33", False),
        ("gpu=cpu attention=in_torch.py", False),
        ("gpu=cpu attention=broken.py", False),
        ("gpu=cpu", False),
        ("impl=triton", False),
    ],
)
def test_a_slow_or_timed_interpreter_is_announced(command, warns, jobs, caplog, tmp_path, monkeypatch):
    for name, text in {"in_triton": "import triton.language", "in_torch": "import torch", "broken": "def"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    jobs(command)
    assert ("run in its interpreter" in caplog.text) == warns


@pytest.mark.parametrize(("command", "size"), [("workload=xl", (1600, 25)), ("width=256 heads=2", (256, 2))])
def test_another_size_means_random_weights(command, size, jobs):
    model = jobs(f"model=auto {command}")[0].model
    assert (model.name, model.architecture) == ("random", GPT2Architecture(*size))


def test_a_sweep_is_every_combination_wherever_the_flag_stands(jobs):
    swept = jobs("impl=eager,cuda -m params.qkv.tile=range(1,3) vs=hf,libs")
    assert [(job.variants[0].impl, job.variants[0].params) for job in swept] == [
        (impl, {"qkv": {"tile": tile}}) for impl in ("eager", "cuda") for tile in (1, 2)
    ]
    assert {len(job.variants) for job in swept} == {3}


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.text("aé /\\'\"=,()[]{}$:.#", min_size=1).filter(str.strip))
@example("Hello, world")
@example("a (1)/lr=0.1")
@example("${oc.env:HOME}\\${x}")
def test_a_path_arrives_as_typed(path):
    assert compose.points(arguments.parse([f"out={path}", "-m"]))[0].config.out == path


@pytest.mark.parametrize(
    ("card", "command", "peak"),
    [
        (H100, "", Peak(989, 3350)),
        (H100, "dtype=fp32", Peak(67, 3350)),
        (("NVIDIA H100 PCIe", 90), "", Peak(756, 2000)),
        (("NVIDIA H200", 90), "gpu=h100", Peak(989, 4800)),
        (("NVIDIA A100-SXM4-80GB", 80), "dtype=fp32 matmul=tf32", Peak(156, 2039)),
        (("NVIDIA GeForce RTX 4090 Laptop GPU", 89), "", None),
        (("NVIDIA GeForce RTX 4090", 89), "", Peak(165, 1008)),
        (("NVIDIA GeForce RTX 4090 D", 89), "", None),
        (("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 90), "gpu=h100", None),
        (("GRID A100-10C", 80), "", None),
        (("NVIDIA L40S", 89), "", None),
        (("NVIDIA A100-PCIE-40GB", 80), "", Peak(312, 1555)),
        (("NVIDIA GH200 480GB", 90), "", Peak(989, 4000)),
        (("NVIDIA GH200 144G HBM3e", 90), "", Peak(989, 4900)),
        (("NVIDIA GB200", 100), "", Peak(2500, 8000)),
        (("NVIDIA B300 SXM6 AC", 103), "", Peak(2250, 8000)),
        (("NVIDIA H20", 90), "", Peak(148, 4000)),
        (("NVIDIA H800", 90), "", Peak(989, 3350)),
        (("NVIDIA H800 PCIe", 90), "", Peak(756, 2000)),
        (("NVIDIA L4", 89), "", Peak(121, 300)),
        (("Tesla T4", 75), "dtype=fp16", Peak(65, 320)),
    ],
)
def test_the_roofline_is_the_real_cards(card, command, peak, jobs):
    assert jobs(command, [card])[0].peak == peak


def test_a_named_card_is_found_among_others(jobs):
    cards = [("Tesla T4", 75), ("NVIDIA H200", 90), H100]
    assert jobs("gpu=h100", cards)[0].device.ordinal == 2
    assert jobs("", cards)[0].variants[0].impl == "eager"


def test_building_needs_no_card(jobs):
    (build,) = jobs("task=build gpu=b200 model=auto attention=cuda", cards=())
    assert (build.impl, build.variant.swaps, build.spec.arch, build.spec.dtype) == (
        None,
        {"attention": "cuda"},
        100,
        "bf16",
    )


def test_impl_offers_every_module_of_impls_and_all_are_registered():
    options = schema.options()["impl"]
    assert sorted(option.name for option in options.values()) == sorted(options) == registry.names()
    assert registry.names() == sorted(registry.IMPLS)
    assert all(importlib.util.find_spec(f"{registry.PACKAGE}.{name}") for name in options)
