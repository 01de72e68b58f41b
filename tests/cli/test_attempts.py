"""watch=true, json=true and gpt2block.run."""

import fcntl
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import hydra
import pytest

import gpt2block
from gpt2block.cli import in_process
from gpt2block.cli.main import main
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Run
from gpt2block.tasks.common import attempts, jobs
from gpt2block.user_kernels.starters import starter
from gpt2block.worker import devices, warm
from tests.processes import PATIENCE, assert_ends, is_running

RUN = Path(__file__).parents[2] / "run.py"
SMALL = ("gpu=cpu", "model=random", "width=64", "seq=17")
RIGHT = "import os, time, torch\ndef qkv(x, weight, bias):\n    return torch.addmm(bias, x, weight)\n"
TELLS_PID = f"{RIGHT}print(os.getpid(), file=open('pids', 'a'), flush=True)\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(RIGHT)
    yield
    in_process.close()


@pytest.fixture
def without_workers(monkeypatch):
    """Everything passes. The list that it gives has actions to take meanwhile."""

    def run_job(job, lend=None):
        while meanwhile:
            meanwhile.pop()()
        return Result.of(job, (Run(variant.name, "pass") for variant in job.variants), Machine("CPU", {}), {})

    meanwhile = []
    for module in (jobs, attempts):
        monkeypatch.setattr(module, "run_job", run_job)
    monkeypatch.setattr(warm.WarmWorkers, "add_spare", lambda self, job: None)
    return meanwhile


def pids():
    return [int(line) for line in Path("pids").read_text().split()]


def test_watch_runs_at_each_save_and_outlives_a_crash_and_a_hang():
    Path("mine.py").write_text(f"{TELLS_PID}import helper\n")
    Path("helper.py").write_text("")
    command = [sys.executable, RUN, "qkv=mine.py", "watch=true", "json=true", "vs=none", "timeout=3", "out=w", *SMALL]
    with Path("errors").open("w") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as watch:

        def after_saving(text):
            Path("draft").write_text(text)
            Path("draft").replace("helper.py")
            return json.loads(watch.stdout.readline())["runs"][0]

        (deadline := threading.Timer(2 * PATIENCE, watch.kill)).start()
        try:
            assert json.loads(watch.stdout.readline())["attempt"]["number"] == 1
            assert "SyntaxError" in after_saving("(")["reason"]
            assert "signal 11" in after_saving("import os; os.kill(os.getpid(), 11)")["reason"]
            assert after_saving("# mended")["median_us"]
            assert "no answer in 3 s" in after_saving("import time; time.sleep(600)")["reason"]
            watch.terminate()  # acts as Ctrl-C, which a shell's background job ignores
            assert (watch.stdout.read(), watch.wait()) == (b"", 2)
        finally:
            deadline.cancel()
            watch.kill()
    first, _, crashed, mended, hung = pids()
    assert first == crashed != mended == hung
    assert not is_running(hung)
    assert Path("w/4/source/helper.py").read_text() == "# mended"
    assert "against the last and best, 1" in Path("errors").read_text()
    assert Path("w/attempts.png").exists()


def test_run_keeps_its_worker_and_prints_nothing(capfd, monkeypatch):
    monkeypatch.setattr(warm.WarmWorkers, "add_spare", lambda self, job: None)
    monkeypatch.setattr(warm, "PACKAGE", Path("package"))
    results = []
    for text in (TELLS_PID, TELLS_PID.replace("(bias, x", "(-bias, x"), TELLS_PID):
        Path("mine.py").write_text(text)
        results.append(gpt2block.run("qkv=mine.py", "vs=eager", *SMALL))
    assert [result["runs"][0]["verdict"] for result in results] == ["pass", "fail", "pass"]
    attempt = results[2]["attempt"]
    assert (attempt["number"], attempt["last"]["number"]) == (3, 1)
    assert json.loads(Path("profiles/runs", attempt["series"], "3/result.json").read_text()) == results[2]
    assert capfd.readouterr() == ("", "")
    (pid,) = set(pids())
    in_process.close()
    assert_ends(pid)


def test_a_worker_is_not_kept_across_a_change_to_what_it_started_with(make_job, monkeypatch, tmp_path):
    monkeypatch.setattr(warm, "PACKAGE", tmp_path)
    job = make_job("eager")
    seen = [warm.surroundings(job)]
    assert warm.surroundings(job) in seen
    for change in (lambda: Path("kernel.cuh").write_text(""), lambda: monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")):
        change()
        assert warm.surroundings(job) not in seen
        seen.append(warm.surroundings(job))


def test_the_card_is_locked_during_an_attempt_only(without_workers, install_cards, monkeypatch, tmp_path):
    def is_locked():
        with (tmp_path / "gpt2block-GPU-0.lock").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    install_cards(("NVIDIA H100 80GB HBM3", 90))
    monkeypatch.setattr(devices, "LOCKS", tmp_path)
    during = []
    without_workers.append(lambda: during.append(is_locked()))
    gpt2block.run("qkv=mine.py", "model=random")
    assert (during, is_locked()) == ([True], False)


def test_a_file_that_is_saved_during_its_attempt_has_no_verdict(without_workers):
    without_workers.append(lambda: Path("mine.py").write_text("# newer"))
    mine, eager = gpt2block.run("qkv=mine.py", "vs=eager", "out=here", *SMALL)["runs"]
    assert (mine["verdict"], eager["verdict"]) == ("error", "pass")
    assert Path("here/source/mine.py").read_text() == RIGHT


def test_an_attempt_keeps_the_headers_that_are_the_users(without_workers):
    Path("src").mkdir()
    Path("src/mine.cu").write_text('#include "gpt2block.h"\n#include "../common.cuh"\n')
    Path("common.cuh").write_text("")
    gpt2block.run("qkv=src/mine.cu", "out=here", *SMALL)
    kept = {str(file.relative_to("here/source")) for file in Path("here/source").rglob("*.*")}
    assert kept == {"src/mine.cu", "common.cuh"}


def test_run_works_inside_a_hydra_application(without_workers):
    Path("theirs.yaml").write_text("rate: 3")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        assert gpt2block.run(*SMALL)["case"]["seq"] == 17
        assert hydra.compose("theirs").rate == 3


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("qkv=absent.py", "does not exist"),
        ("-m", "once for each"),
        ("watch=true", "never ends"),
        ("task=report", "Use the command line"),
        (["seq=3"], "given a list"),
    ],
)
def test_run_raises_for_what_cannot_start(override, said):
    with pytest.raises(ValueError, match=said):
        gpt2block.run(*SMALL, override)
    assert not Path("profiles").exists()


@pytest.mark.parametrize(
    ("command", "said"),
    [("watch=true", "none is named"), ("-m watch=true qkv=mine.py", "-m"), ("task=new watch=true", "task=bench")],
)
def test_watch_needs_one_job_with_a_file(command, said, capsys):
    assert main([*SMALL, *command.split()]) == 2
    assert said in capsys.readouterr().err
    assert not Path("profiles").exists()


def test_json_is_one_line_for_each_job_and_nothing_else(without_workers, monkeypatch, capsys):
    monkeypatch.setattr("gpt2block.tasks.report.write", lambda results, folder: folder / "report.html")
    assert main(["-m", "json=true", *SMALL, "seq=3,5", "out=here"]) == 0
    printed = capsys.readouterr()
    stored = [json.loads(Path(f"here/{number}/result.json").read_text()) for number in range(2)]
    assert list(map(json.loads, printed.out.splitlines())) == stored
    assert "verdict" in printed.err


@pytest.mark.gpu
def test_attempts_on_a_card_share_a_worker_and_outlive_an_illegal_access():
    def attempt(*overrides):
        mine, *baselines = gpt2block.run(*overrides, "model=random", "width=128", "seq=65")["runs"]
        assert all(run["timing"] == "graph" for run in baselines), baselines
        return mine["verdict"], mine["timing"]

    Path("mine.py").write_text(TELLS_PID)
    Path("tiled.py").write_text(starter("qkv", "triton"))
    Path("mine.cu").write_text(starter("qkv", "cuda"))
    for file in ("mine.py", "tiled.py", "tiled.py", "mine.cu", "mine.cu", "mine.py"):
        assert attempt(f"qkv={file}", "impl=eager") == ("pass", "graph"), file
    Path("illegal.py").write_text(
        RIGHT.replace("    return", "    x[torch.full((1,), 10**6, device=x.device)]\n    return")
    )
    assert attempt("qkv=illegal.py", "impl=eager") == ("error", None)
    assert attempt("qkv=mine.py", "impl=eager") == ("pass", "graph")
    first, later, after_the_fault = pids()
    assert first == later != after_the_fault != os.getpid()
