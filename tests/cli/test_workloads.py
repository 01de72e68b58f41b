"""`workload=decode`, `workload=leetgpu` and `layer=all`, from the arguments to the table and the file."""

import json
from pathlib import Path

import pytest
from rich.console import Console

from gpt2block import memory, roofline
from gpt2block.build.cached import cached_attention
from gpt2block.cli import arguments, compose, layers
from gpt2block.cli.main import main
from gpt2block.cli.resolve import resolve
from gpt2block.contract import STEPS, Shape, Unsupported
from gpt2block.impls import eager
from gpt2block.job import Architecture, Case
from gpt2block.own.files import locate
from gpt2block.report.load import load, record_of
from gpt2block.result import Machine, Result, to_json
from gpt2block.whole import load as whole


def job_of(command):
    (point,) = compose.points(arguments.parse([*command.split(), "model=random"]))
    return resolve(point.config, "gpt2block")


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
def test_the_case(command, case):
    assert job_of(f"gpu=cpu {command}").case == case


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("layer=all", "Type task=verify"),
        ("layer=every task=verify", "or all with task=verify"),
        ("layer=ALL task=verify workload=decode batch=2", "needs batch=1 and context=0 and seq=2 or more"),
        ("layer=all task=verify profile=torch", "watches one block"),
        ("task=generate context=4", "takes no context="),
        ("task=ladder workload=leetgpu", "leave workload=leetgpu out"),
        ("params.block.tile=1", "block=FILE"),
    ],
)
def test_refusals(command, message, capsys):
    assert main(["gpu=cpu", *command.split()]) == 2
    assert message in capsys.readouterr().err


def test_tiles_are_offered_where_there_is_one_launch(install_cards, monkeypatch):
    install_cards(("NVIDIA H100 80GB HBM3", 90))
    monkeypatch.setattr(memory, "capacity", lambda card: None)
    assert job_of("workload=decode profile=tiles").profile == "tiles"
    for other in ("launch=chain vs=none", "seq=2 launch=single"):
        with pytest.raises(ValueError, match="single launch"):
            job_of(f"workload=decode profile=tiles {other}")


def test_the_roofline_and_the_memory_count_the_cache():
    plain, cached = (job_of(f"gpu=cpu dtype=bf16 seq=1 context={context}") for context in (0, 1023))
    without, with_cache = (roofline.work(STEPS, job.case, Architecture()) for job in (plain, cached))
    assert with_cache.bytes - without.bytes == 2 * 1024 * 768 * 2
    assert with_cache.flops - without.flops == 4 * 1023 * 768
    assert roofline.work(("mlp",), cached.case, Architecture()).cache_bytes == 0
    assert memory.needed(cached) - memory.needed(plain) > 5 * with_cache.cache_bytes


def test_a_repacking_block_reads_the_weights_as_they_are_stored():
    assert roofline.work(STEPS, job_of("gpu=cpu workload=leetgpu").case, Architecture()).weight_bytes == 4 * 7_087_872


def test_a_result_without_these_fields_still_opens():
    file = Path(__file__).parents[2] / "profiles/h100/short/result.json"
    document = json.loads(file.read_bytes())
    document["case"] = {key: document["case"][key] for key in ("batch", "seq", "causal", "dtype", "matmul")}
    assert record_of(document, "old").case == Case(1, 128, True, "bf16", "bf16")


def test_all_layers_give_a_table_and_a_result(run_here, own_kernels, make_job, monkeypatch, tmp_path):
    for name, size in {"LAYERS": 2, "POSITIONS": 16, "GPT2_VOCABULARY": 300}.items():
        monkeypatch.setattr(whole, name, size)
    monkeypatch.setattr(whole, "pretrained_tokenizer", lambda: None)
    own_kernels(proj=lambda *given: eager.proj(*given) / 0)
    job = make_job("eager", "own", "libs", all_layers=True)
    result = Result(job, Machine("CPU", {}), tuple(run_here(job).values()), {})
    console = Console(width=120, record=True)
    console.print(layers.render(result))
    lines = [line.split() for line in console.export_text().splitlines()]
    assert lines[0][:4] == ["every", "block,", "16", "tokens"]
    assert ["verdict", "pass", "fail", "unsupported"] in lines
    assert [line[-1] for line in lines if line[:2] == ["block", "1"]] == ["NaN/8"]
    (tmp_path / "result.json").write_text(to_json(result))
    (record,) = load([tmp_path])
    assert (record.weights.layer, record.subject.all_layers) == ("all", result.runs[0].all_layers)


@pytest.mark.hopper
@pytest.mark.parametrize(("profile", "field"), [("tiles", "tiles"), ("torch", "timeline")])
def test_decode_is_profiled(profile, field, tmp_path):
    assert main(["workload=decode", "model=random", f"profile={profile}", f"out={tmp_path}"]) == 0
    assert getattr(load([tmp_path])[0].subject, field)


def test_a_build_for_decode_compiles_the_cache_write_and_refuses_a_whole_block(tmp_path):
    request = job_of("task=build gpu=h100 workload=decode impl=triton width=64")
    kernels = cached_attention("triton", request.spec, Shape(1, 1), request.case.context)
    assert [kernel.name for kernel in kernels] == ["append_to_cache", "attention"]
    (tmp_path / "mine.py").touch()
    with pytest.raises(Unsupported, match="context=0"):
        cached_attention(locate("block", str(tmp_path / "mine.py")), request.spec, Shape(1, 1), 9)
