"""Ablations, reports and launchers, from the command to its output."""

import fcntl
import json
import os
import subprocess
import sys

import pytest

from gpt2block.cli import arguments, compose, launcher
from gpt2block.cli.main import main
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Run
from gpt2block.results.stats import estimate
from gpt2block.tasks.common import jobs
from gpt2block.worker import devices

SMALL = ["gpu=cpu", "width=64", "seq=8"]
H100 = ("NVIDIA H100 80GB HBM3", 90)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "LOCKS", tmp_path)


@pytest.fixture
def savings(monkeypatch):
    """Stands in for the worker. Maps a stage to what swapping it saves of 100 ± 0.5 µs, or to None if it is wrong."""
    saved = {}

    def outcome(variant):
        stages = {stage: variant.swaps.get(stage, variant.impl) for stage in saved}
        gains = [saved[stage] for stage, name in stages.items() if name != "eager"]
        if None in gains:
            return Run(variant.name, "fail", "It is wrong.", stages=stages)
        time = estimate([100 - sum(gains) + noise for noise in (-0.5, 0, 0.5)])
        return Run(variant.name, "pass", stages=stages, timing="cpu", time=time, plain_call=time)

    monkeypatch.setattr(jobs, "run_job", lambda job: Result.of(job, map(outcome, job.variants), Machine("CPU", {}), {}))
    return saved


def printed(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_an_ablation_shows_what_each_swap_saves(savings, tmp_path, capsys):
    savings.update(layernorm=0.5, qkv=10, attention=20, proj=-5, mlp=None)
    assert main([*SMALL, "task=ablate", "impl=triton", "qkv=compile", "params.proj.block_n=64", "out=a"]) == 1
    lines = printed(capsys)
    assert "layernorm triton 99.5 no change (-0.5 to 1.5) 99.5 no change (-0.5 to 1.5)" in lines
    assert "qkv compile 90.0 10.0 (9.0 to 11.0) 89.5 10.0 (9.0 to 11.0)" in lines
    assert "proj triton 105.0 -5.0 (-6.0 to -4.0) 74.5 -5.0 (-6.0 to -4.0)" in lines
    assert "mlp triton fail fail" in lines
    assert "eager mlp=triton: fail. It is wrong." in lines

    document = json.loads((tmp_path / "a/result.json").read_text())
    names, ablation = [run["name"] for run in document["runs"]], document["ablation"]
    assert len(names) == len(set(names)) == 10
    assert (ablation["base"], ablation["cumulative"]["mlp"]) == ("eager", names[0])
    assert ablation["alone"]["proj"] == "eager proj=triton proj.block_n=64"
    assert ablation["cumulative"]["qkv"] == "eager layernorm=triton qkv=compile"


def test_a_report_on_two_runs_says_which_is_faster(savings, tmp_path, capsys):
    for out, saved in {"old": 0, "new (é)": 20}.items():
        savings.update(qkv=saved)
        assert main([*SMALL, "impl=triton", "vs=none", f"out={out}"]) == 0
    assert main(["task=report", "runs=old,new (é)"]) == 0
    assert any("faster" in line for line in printed(capsys))
    assert len(list(tmp_path.glob("profiles/runs/*/report.html"))) == 1


def test_a_job_holds_its_cards_lock(install_cards, monkeypatch, tmp_path):
    def run_job(job):
        with (tmp_path / "gpt2block-GPU-0.lock").open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return Result.of(job, [Run("fused", "pass")], Machine("H100", {}), {})

    install_cards(H100)
    monkeypatch.setattr(jobs, "run_job", run_job)
    assert main(["model=random", "vs=none"]) == 0


def launched(*typed):
    command = arguments.parse(["-m", "model=random", "seq=1,2,3", *typed])
    return launcher.prepare(command, compose.points(command))


def test_local_jobs_are_spread_over_the_cards_of_one_model(install_cards):
    install_cards(H100, ("NVIDIA A100", 80), H100)
    assert [job.device.ordinal for job in launched("hydra/launcher=submitit_local")] == [0, 2, 0]


def test_slurm_jobs_need_no_card_where_they_are_submitted(install_cards, monkeypatch):
    install_cards()
    monkeypatch.setattr(launcher.shutil, "which", lambda name: name)
    settings = "hydra.launcher.gpus_per_node=1", "hydra.launcher.additional_parameters.exclusive=true"
    assert [config.seq for config in launched("gpu=h100", "hydra/launcher=submitit_slurm", *settings)] == [1, 2, 3]


def test_a_missing_plugin_is_named():
    program = "import sys; sys.modules['hydra_plugins'] = None; from gpt2block.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, *SMALL, "-m", "hydra/launcher=submitit_local"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "Install gpt2block's `submitit` extra" in done.stderr


def test_a_sweep_under_submitit(tmp_path, capsys):
    assert main([*SMALL, "-m", "impl=eager,libs", "task=verify", "hydra/launcher=submitit_local", "out=a b"]) == 2
    assert {"0 eager pass", "1 libs unsupported"} <= set(printed(capsys))
    folders = sorted(path for path in (tmp_path / "a b").iterdir() if path.is_dir())
    assert [[file.name for file in folder.iterdir()] for folder in folders] == [["result.json"]] * 2
