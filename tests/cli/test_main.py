import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gpt2block.cli.main import main
from gpt2block.cli.schema import KEYS
from gpt2block.core.errors import UsageError
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Run
from gpt2block.tasks import TASKS
from gpt2block.tasks.common import jobs
from gpt2block.tasks.leetgpu.challenge import STARTERS

RUN_PY = Path(__file__).parents[2] / "run.py"
OWN_KEYS = sorted({key for task in TASKS.values() for key in task.own_keys} - {"tuned"})  # it is read into other keys
SMALL = ["gpu=cpu", "width=64", "seq=8"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def passing(job):
    return Result.of(job, [Run(variant.name, "pass") for variant in job.variants], Machine("CPU", {}), {})


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("impl=fuesd", "impl=fused"),
        ("attention=tritn", "attention=triton"),
        ("vs=lib", "vs=libs"),
        ("sq=64", "seq=64"),
        ("workload.seq=64", "seq=64"),
        ("--seq=64", "as in seq=64"),
        ("fused", "key=value"),
        ("runs/lr=0.1", "not a key"),
        ("seq=", "no value"),
        ("seq=0", "from 1"),
        ("seq=1.5", "whole number"),
        ("causal=maybe seq=4", "true or false"),
        ("timeout=nan", "above 0"),
        ("seq=1,2", "Add -m"),
        ("-m seq=4,0", "from 1"),
        ("-m impl=eager,fuesd", "impl=fused"),
        ("vs=[libs", "vs=eager,libs"),
        ("vs=[{seq:4}]", "cannot override seq"),
        ("params.tile=4", "params.STAGE.NAME"),
        ("params.gemm.tile=4", "layernorm, qkv"),
        ("launch=twice", "auto, chain, single"),
        ("dtype=int8", "bf16, fp16, fp32"),
        ("dtype=bf16 matmul=tf32", "dtype=fp32"),
        ("width=100", "heads="),
        ("width=128 heads=3", "divide"),
        ("model=no/such/lr=0.1", "neither a folder nor a hub name"),
        ("model=. width=64", "Leave width out"),
        ("gpu=h100", "task=build gpu=h100"),
        ("task=build", "gpu=h100"),
        ("out=/dev/null/x", "out="),
        ("profile=nsight", "ncu, none, nsys, tiles, torch"),
        ("profile=nsys", "profile=torch"),
        ("profile=torch task=build gpu=h100", "profile=torch belongs to task=bench or"),
        ("task=ablate", "impl=cuda"),
        ("task=report", "needs runs="),
        ("task=judge model=auto out=deep/down", "needs solution="),
        ("task=judge model=auto solution=nowhere.py", "cannot be read"),
        ("task=report runs=nowhere", "does not exist"),
        ("task=report runs=a,b -m", "Leave -m out"),
        ("runs=old", "task=report"),
        ("hydra/launcher=submitit_local", "Add -m"),
        ("-m launcher=submitit_local", "hydra/launcher=submitit_local"),
        ("-m hydra/launcher=slurm", "submitit_slurm"),
        ("-m hydra.launcher.timeout_min=5", "Add hydra/launcher="),
        ("-m hydra/launcher=submitit_local hydra.launcher.partition=x", "timeout_min"),
        ("-m hydra/launcher=submitit_local seq=4,0", "from 1"),
    ],
)
def test_bad_input_says_what_to_type_and_leaves_nothing(command, advice, install_cards, capsys, tmp_path):
    install_cards()
    assert main(["model=random", *shlex.split(command)]) == 2
    assert advice in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("key", OWN_KEYS)
def test_a_tasks_own_key_is_refused_by_every_other_task(key, capsys, tmp_path):
    setting = f"{key}={'true' if key in ('sanitize', 'watch', 'json') else 2}"
    owners = [task for task in TASKS if key in (*TASKS[task].own_keys, *TASKS[task].takes)]
    owner = " or task=".join(owners)
    for other in (task for task in TASKS if task not in owners):
        assert main([f"task={other}", setting]) == 2
        assert f"{setting} belongs to task={owner}, and this is task={other}." in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_help_starts_a_line_with_every_key(capsys):
    assert main(["seq=oops", "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    # Choices are indented by four, and some share a key's name.
    first_words = {line.split()[0] for line in lines if re.match(r"( {2}| {6})\S", line)}
    assert set(KEYS) - first_words == set()


@pytest.mark.parametrize("task", TASKS)
def test_help_lists_a_tasks_own_keys_under_it(task, capsys):
    assert main(["--help"]) == 0
    entry = re.search(
        rf"^ {{4}}{task} +{re.escape(TASKS[task].summary)}\n((?: {{6}}.*\n)*)", capsys.readouterr().out, re.M
    )
    assert [line.split()[0] for line in entry[1].splitlines()] == list(TASKS[task].own_keys)


def test_an_unforeseen_exception_exits_2_with_its_traceback(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(jobs, "run_job", lambda job: int("not a UsageError"))
    assert main([*SMALL, "out=mine"]) == 2
    assert re.search(r"Traceback.*ValueError", capsys.readouterr().err, re.S)
    assert list(tmp_path.iterdir()) == []


def test_two_runs_never_share_a_folder(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(jobs, "run_job", passing)
    assert [main(SMALL), main(SMALL), main([*SMALL, "out=mine"]), main([*SMALL, "out=mine"])] == [0, 0, 0, 2]
    assert "holds another run" in capsys.readouterr().err
    assert len(list(tmp_path.glob("profiles/runs/*/result.json"))) == 2


def test_a_sweep_goes_on_after_a_job_that_cannot_run_and_ends_in_one_table(monkeypatch, tmp_path, capsys):
    def run_job(job):
        if job.case.seq == 2:
            raise UsageError("no")
        return passing(job)

    monkeypatch.setattr(jobs, "run_job", run_job)
    assert main([*SMALL, "-m", "seq=1,2,3", "out=sweep"]) == 2
    written = {file.parent.name: json.loads(file.read_text())["case"]["seq"] for file in tmp_path.glob("sweep/?/*")}
    assert written == {"0": 1, "2": 3}
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert lines[-4:] == ["0 1 pass", "1 2 did not run", "2 3 pass", "Wrote sweep/report.html"]
    assert (tmp_path / "sweep/report.html").exists()


def test_ctrl_c_leaves_no_result(monkeypatch, tmp_path):
    def interrupted(job):
        raise KeyboardInterrupt

    monkeypatch.setattr(jobs, "run_job", interrupted)
    assert main([*SMALL, "out=mine"]) == 130
    assert list(tmp_path.iterdir()) == []


def run_py(*arguments):
    """What the command printed, and the modules that its own process imported."""
    command = [sys.executable, "-X", "importtime", RUN_PY, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    return done.stdout, imported


@pytest.mark.parametrize(
    "arguments",
    [
        ["task=generate", *SMALL, "tokens=2"],
        ["task=judge", "gpu=cpu", f"solution={STARTERS / 'torch.py'}", "vs=none"],
        ["task=new", "stage=attention"],
        ["task=new", "stage=qkv", "qkv=ladder.naive"],
        ["task=report", f"runs={RUN_PY.parent / 'profiles/h100/short'}"],
    ],
    ids=["generate", "judge", "new", "new from a rung", "report"],
)
def test_the_parent_imports_no_pytorch(arguments):
    _, imported = run_py(*arguments)
    assert not {"torch", "transformers"} & imported


def test_a_whole_run_in_which_the_parent_imports_no_pytorch(tmp_path):
    printed, imported = run_py(*SMALL, "attention=triton", "vs=hf,libs", "out=café (1)")
    assert not {"torch", "transformers", "matplotlib", "gpt2block.report.page"} & imported
    assert "attention (triton)" in printed

    (file,) = (tmp_path / "café (1)").iterdir()
    document = json.loads(file.read_text())
    candidate, hf, libs = document["runs"]
    assert (file.name, document["format"]) == ("result.json", 1)
    assert (document["input"], document["model"]["gelu_substituted"]) == ("random", False)
    assert (candidate["verdict"], candidate["timing"], candidate["stages"]["attention"]) == ("pass", "cpu", "triton")
    assert candidate["median_us"] > 0 < hf["median_us"]
    assert (libs["verdict"], libs["median_us"]) == ("unsupported", None)


@pytest.mark.hopper
def test_the_main_job(tmp_path):
    assert main(["impl=fused", "gpu=h100", "model=random", "out=main"]) == 0
    runs = json.loads((tmp_path / "main/result.json").read_text())["runs"]
    assert [(run["name"], run["timing"]) for run in runs] == [("fused", "graph"), ("libs", "graph")]
    assert all(0 < run["rates"]["roofline_share"] < 1 for run in runs)
