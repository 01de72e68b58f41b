import json
from pathlib import Path

import pytest

from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.results.job import Ablation, Model, Peak, Variant
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Check, Diagnosis, Rates, Run, SpanResult, Time

ROOT = Path(__file__).parents[2]
STORED = [*ROOT.glob("profiles/h100/**/result.json"), *ROOT.glob("tests/compatibility/format_1/results/**/result.json")]


def test_nothing_private_is_shared_and_nan_stays_valid_json(make_job):
    job = make_job("eager", model=Model("tuned", GPT2Architecture(), 2, Path("/home/ada/tuned")))
    reason = "nvcc failed: /home/ada/k/gemm.cu(3): 1/2 of '/home/ada/b.cuh', see https://example.org/a/b"
    run = Run("eager", "fail", reason, check=Check("probe", "rms", None, 3, "row 0, token 0"))
    text = Result.of(job, [run], Machine("CPU", {}), seconds={}).to_json()
    assert "ada" not in text
    (written,) = json.loads(text)["runs"]
    assert written["reason"] == "nvcc failed: gemm.cu(3): 1/2 of 'b.cuh', see https://example.org/a/b"
    assert (written["median_us"], written["check"]["error"]) == (None, None)


@pytest.mark.parametrize(("verdict", "status"), [("pass", 0), ("fail", 1), ("error", 2), ("unsupported", 2)])
def test_the_candidate_decides_the_exit_status(verdict, status, make_job):
    runs = Run("eager", verdict), Run("hf", "fail")
    assert Result.of(make_job("eager", "hf"), runs, Machine("CPU", {}), seconds={}).exit_status == status


def test_a_result_written_and_read_back_is_equal(make_job):
    time, rates = Time(2.0, (1.0, 3.0), (1.0, 2.0, 3.0)), Rates(1.0, 2.0, None, None)
    spans = (SpanResult(("ln_1", "qkv"), "eager", Check("probe", "rms", 0.5, 3, "row 0"), time, rates),)
    diagnosis = Diagnosis("probe", (1, 2, 4), (0, 1, 3), None, 0.25, ("Only token 1.",), (1, 1), ("....", "N+##"))
    runs = [
        Run("a", "pass", spans=spans, timing="cpu", time=time, rates=rates),
        Run("b", "fail", "Wrong.", check=Check("probe", "element", None, 2.5, "row 0"), diagnosis=diagnosis),
    ]
    job = make_job(
        Variant("a", "eager", {"mlp": "triton"}, params={"mlp": {"tile": 64}}),
        Variant("b", "hf"),
        ablation=Ablation("b", alone={"mlp": "a"}, cumulative={"mlp": "a"}),
        peak=Peak(tflops=1000, gb_per_s=3000),
    )
    result = Result.of(job, runs, Machine("CPU", {"torch": "2"}), seconds={"Timing": 1.25}, input="text")
    assert Result.from_json(result.to_json().encode()) == result


def holds(new, old):
    """Whether one JSON value has all of another. Objects may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("file", sorted(STORED), ids=lambda file: str(file.parent.relative_to(ROOT)))
def test_a_stored_result_is_written_again_without_loss(file):
    result = Result.from_json(file.read_bytes())
    assert Result.from_json(result.to_json().encode()) == result
    assert holds(json.loads(result.to_json()), json.loads(file.read_bytes()))
