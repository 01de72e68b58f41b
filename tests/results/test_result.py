import json
from pathlib import Path

import pytest

from gpt2block.job import Architecture, Model
from gpt2block.result import Check, Machine, Result, Run, to_json


def test_nothing_private_is_shared_and_nan_stays_valid_json(make_job):
    job = make_job("eager", model=Model("tuned", Architecture(), 2, Path("/home/ada/tuned")))
    reason = "nvcc failed: /home/ada/k/gemm.cu(3): 1/2 of '/home/ada/b.cuh', see https://example.org/a/b"
    run = Run("eager", "fail", reason, check=Check("probe", "rms", None, 3, "row 0, token 0"))
    text = to_json(Result(job, Machine("CPU", {}), (run,), {}))
    assert "ada" not in text
    (written,) = json.loads(text)["runs"]
    assert written["reason"] == "nvcc failed: gemm.cu(3): 1/2 of 'b.cuh', see https://example.org/a/b"
    assert (written["median_us"], written["check"]["error"]) == (None, None)


@pytest.mark.parametrize(("verdict", "status"), [("pass", 0), ("fail", 1), ("error", 2), ("unsupported", 2)])
def test_the_subject_decides_the_exit_status(verdict, status, make_job):
    runs = Run("eager", verdict), Run("hf", "fail")
    assert Result(make_job("eager", "hf"), Machine("CPU", {}), runs, {}).exit_status == status
