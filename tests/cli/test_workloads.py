"""`workload=decode`, `workload=leetgpu` and `layer=all`, from the arguments to the table and the file."""

import json
from pathlib import Path

import pytest
from rich.console import Console

from gpt2block.cli.main import main
from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.errors import UsageError
from gpt2block.core.family import STEPS
from gpt2block.core.spec import AttentionMetadata, ForwardContext
from gpt2block.impls import eager
from gpt2block.models import whole_model
from gpt2block.native.triton_launch import meta_tensor
from gpt2block.report.load import load
from gpt2block.report.terminal import all_layers
from gpt2block.results import roofline
from gpt2block.results.job import Case
from gpt2block.results.result import Machine, Result
from gpt2block.tasks.build.survey import parts_of, survey
from gpt2block.user_kernels.files import locate
from gpt2block.user_kernels.load import load as load_impl
from gpt2block.user_kernels.starters import starter
from gpt2block.worker import memory


@pytest.fixture
def job_of(prepared):
    return lambda command: prepared(command)[0]


@pytest.mark.parametrize(
    ("command", "case"),
    [
        ("workload=decode", Case(1, 1, True, "fp32", "fp32", 1023)),
        ("workload=decode context=0", Case(1, 1, True, "fp32", "fp32")),
        ("workload=short context=7", Case(1, 128, True, "fp32", "fp32", 7)),
        ("workload=leetgpu", Case(1, 1024, False, "fp32", "fp16", repack=True)),
        ("workload=leetgpu matmul=fp32", Case(1, 1024, False, "fp32", "fp32", repack=True)),
        ("workload=leetgpu dtype=bf16", Case(1, 1024, False, "bf16", "bf16", repack=True)),
    ],
)
def test_the_case(command, case, job_of):
    assert job_of(f"gpu=cpu {command}").case == case


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("layer=all", "Type task=verify"),
        ("layer=every task=verify", "or all with task=verify"),
        ("layer=ALL task=verify workload=decode batch=2", "needs batch=1 and context=0 and seq=2 or more"),
        ("layer=all task=verify profile=torch", "watches one block"),
        ("task=generate context=4", "context=4 belongs to task=bench or"),
        ("task=ladder workload=leetgpu", "leave workload=leetgpu out"),
        ("params.block.tile=1", "block=FILE"),
    ],
)
def test_refusals(command, message, capsys):
    assert main(["gpu=cpu", *command.split()]) == 2
    assert message in capsys.readouterr().err


def test_tiles_are_offered_where_there_is_a_megakernel(install_cards, job_of, monkeypatch):
    install_cards(("NVIDIA H100 80GB HBM3", 90))
    monkeypatch.setattr(memory, "memory_bytes", lambda device: None)
    job = job_of("workload=decode profile=tiles")
    assert job.profile == "tiles"
    assert [(v.name, v.launch) for v in job.variants] == [("fused launch=single", "single"), ("libs", "auto")]
    assert [v.launch for v in job_of("workload=decode profile=tiles launch=single vs=fused").variants] == [
        "single",
        "auto",
    ]
    for other in ("launch=chain vs=none", "seq=2 launch=single"):
        with pytest.raises(UsageError, match="megakernels"):
            job_of(f"workload=decode profile=tiles {other}")


def test_the_roofline_and_the_memory_count_the_cache(job_of):
    plain, cached = (job_of(f"gpu=cpu dtype=bf16 seq=1 context={context}") for context in (0, 1023))
    without, with_cache = (roofline.work(STEPS, job.case, job.model) for job in (plain, cached))
    assert with_cache.bytes - without.bytes == 2 * 1024 * 768 * 2
    assert with_cache.flops - without.flops == 4 * 1023 * 768
    assert roofline.work(("mlp",), cached.case, cached.model).cache_bytes == 0
    assert memory.needed(cached) - memory.needed(plain) > 5 * with_cache.cache_bytes


def test_a_repacking_block_reads_the_weights_as_they_are_stored(job_of):
    job = job_of("gpu=cpu workload=leetgpu")
    assert roofline.work(STEPS, job.case, job.model).weight_bytes == 4 * 7_087_872


def test_a_result_without_these_fields_still_opens():
    file = Path(__file__).parents[2] / "profiles/h100/short/result.json"
    document = json.loads(file.read_bytes())
    document["case"] = {key: document["case"][key] for key in ("batch", "seq", "causal", "dtype", "matmul")}
    assert Result.from_json(json.dumps(document).encode()).case == Case(1, 128, True, "bf16", "bf16")


def test_all_layers_give_a_table_and_a_result(small_random, run_here, own_kernels, make_job, monkeypatch, tmp_path):
    monkeypatch.setattr(whole_model, "POSITIONS", 16)
    own_kernels(proj=lambda *given: eager.proj(*given) / 0)
    job = make_job("eager", "own", "libs", all_layers=True)
    result = Result.of(job, run_here(job).values(), Machine("CPU", {}), {})
    console = Console(width=120, record=True)
    console.print(all_layers.render(result))
    lines = [line.split() for line in console.export_text().splitlines()]
    assert lines[0][:4] == ["every", "block,", "16", "tokens"]
    assert ["verdict", "pass", "fail", "unsupported"] in lines
    assert [line[-1] for line in lines if line[:2] == ["block", "1"]] == ["NaN/8"]
    (tmp_path / "result.json").write_text(result.to_json())
    (stored,) = load([tmp_path])
    assert (stored.checkpoint.layer, stored.candidate.all_layers) == ("all", result.runs[0].all_layers)


@pytest.mark.hopper
@pytest.mark.parametrize(("profile", "field"), [("tiles", "tiles"), ("torch", "timeline")])
def test_decode_is_profiled(profile, field, tmp_path):
    assert main(["workload=decode", "model=random", f"profile={profile}", f"out={tmp_path}"]) == 0
    assert getattr(load([tmp_path])[0].candidate, field)


@pytest.mark.parametrize(("impl", "writes"), [("cuda", False), ("fused", False), ("cuda_mma", True)])
def test_a_build_lists_no_cache_write_for_an_attention_that_appends(job_of, impl, writes):
    build = job_of("task=build gpu=h100 workload=decode width=64")
    context = ForwardContext(1, 1, AttentionMetadata(DenseCache.allocate(meta_tensor(build.spec), 1, 64, build.spec)))
    parts = parts_of(load_impl(impl), "attention", build.spec, context, cut=False)
    assert [kernel.name for part in parts for kernel in part.triton] == ["append_to_cache"] * writes


def test_a_build_for_decode_compiles_the_cache_write_and_refuses_a_whole_block(job_of, tmp_path):
    build = job_of("task=build gpu=h100 workload=decode impl=triton width=64")
    rows = survey("eager", {"attention": "triton"}, build.spec, build.case).rows
    assert [row.kernel.name for row in rows] == ["append_to_cache", "attention"]
    (tmp_path / "mine.py").write_text(starter("block", "torch"))
    report = survey(locate("block", tmp_path / "mine.py"), {}, build.spec, build.case)
    assert "context=0" in report.not_covered["mine.py"]["attention"]
