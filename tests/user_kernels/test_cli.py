import functools
import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpt2block.cli import arguments, compose
from gpt2block.cli.main import main
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Run
from gpt2block.tasks import bench
from gpt2block.tasks.common import jobs
from gpt2block.user_kernels.starters import starter
from gpt2block.worker.under_tool import SANITIZER

RUN_PY = Path(__file__).parents[2] / "run.py"
SMALL = ["gpu=cpu", "width=64", "seq=8"]


@pytest.fixture
def files(tmp_path):
    for name in ("a.py", "Old/a.py", "café (1)/lr=0.1, b.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('only a worker may run this')")


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("mlp=a.py", [["eager mlp=a.py", "eager", "hf"]]),
        ("impl=triton block=a.py params.block.tile=2", [["block=a.py block.tile=2", "triton", "hf"]]),
        ("mlp=a.py vs=[{mlp:Old/a.py},{block:a.py}]", [["eager mlp=a.py", "eager mlp=Old/a.py", "block=a.py"]]),
        ("block=a.py vs={block:Old/a.py},{impl:hf}", [["block=a.py", "block=Old/a.py", "hf"]]),
        ("'vs={qkv:hf, mlp: café (1)/lr=0.1, b.py}'", [["eager", "eager qkv=hf mlp=café (1)/lr=0.1, b.py"]]),
        ("""'vs=[{mlp:"a.py"}]'""", [["eager", "eager mlp=a.py"]]),
        ("'mlp=café (1)/lr=0.1, b.py' vs=none hydra.job.chdir=true", [["eager mlp=café (1)/lr=0.1, b.py"]]),
        ("-m mlp=Old/a.py,TRITON vs=none", [["eager mlp=Old/a.py"], ["eager mlp=triton"]]),
        ("-m mlp=a.py params.mlp.n=1,2 vs=none", [["eager mlp=a.py mlp.n=1"], ["eager mlp=a.py mlp.n=2"]]),
    ],
)
def test_the_candidate_and_its_baselines(command, names, files):
    points = compose.points(arguments.parse([*SMALL, *shlex.split(command)]))
    prepared = [bench.BENCH.prepare(point.config) for point in points]
    assert [[variant.name for variant in job.variants] for job in prepared] == names


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("mlp=b.py", "task=new stage=mlp"),
        ("mlp=Old/", "not a .py or .cu file"),
        ("mlp=kernel.cpp", "or name a .py or .cu file"),
        ("block=fused", "not a .py or .cu file"),
        ("impl=a.py", "block=a.py"),
        ("mlp=a.py vs=Old/a.py", "vs=[{mlp:Old/a.py}]"),
        ("block=a.py mlp=triton", "mlp cannot be swapped"),
        ("block=a.py task=ablate", "task=bench"),
        ("block=a.py params.mlp.n=1", "params.block"),
        ("params.block.n=1", "block=FILE"),
        ("task=new", "needs stage="),
        ("task=new stage=atention", "stage=attention"),
        ("task=new stage=mlp lang=rust", "triton, cuda, torch"),
        ("task=new stage=mlp mlp=cuda", "cannot start from"),
        ("task=new stage=mlp out=a.py", "Name another folder"),
        ("task=new stage=mlp prompt=Hello", "task=generate"),
        ("lang=cuda", "task=new"),
        ("seeds=3", "task=judge"),
        ("sanitize=true", "task=verify"),
        ("sanitize=true task=verify", "needs an NVIDIA GPU"),
        ("batch=100000 seq=100000", "GB with its reference answers, and this machine has"),
        ("width=6400000", "Lower batch="),
    ],
)
def test_bad_input_says_what_to_type(command, advice, files, capsys):
    assert main([*SMALL, *shlex.split(command)]) == 2
    assert advice in capsys.readouterr().err


def test_a_whole_run_explains_the_fault_and_shares_no_path(run_here, tmp_path, monkeypatch, capsys):
    def run_job(job):
        runs = run_here(job)
        return Result.of(job, [runs[variant.name] for variant in job.variants], Machine("CPU", {}), {})

    monkeypatch.setattr(jobs, "run_job", run_job)
    (folder := tmp_path / "ada lovelace é").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    text = starter("attention", "torch")
    (wrong := folder / "[bold].py").write_text(text.replace("if causal", "if False"), "utf-8-sig", newline="\r\n")
    (folder / "old.py").write_text(text)
    (folder / "raises.py").write_text("open(__file__ + '.absent')")
    others = f"vs=[{{attention:../{folder.name}/old.py}},{{attention:{folder}/raises.py}}]"
    assert main([*SMALL, f"attention={wrong}", others, "out=run"]) == 1
    out = capsys.readouterr().out
    assert "eager attention=[bold].py: fail" in out and "Worst element" in out and "token 7 ....." in out

    written = Path("run/result.json").read_text()
    assert "lovelace" not in written and tmp_path.name not in written
    candidate, old, raises = json.loads(written)["runs"]
    sha256 = hashlib.sha256(wrong.read_bytes()).hexdigest()
    assert candidate["files"] == {"attention": {"name": "[bold].py", "sha256": sha256}}
    assert (candidate["median_us"], old["verdict"], raises["verdict"]) == (None, "pass", "error")


def test_ctrl_c_during_a_hung_kernel_leaves_no_process_and_no_file(tmp_path):
    (tmp_path / "hangs.py").write_text(
        "import os, subprocess\nchild = subprocess.Popen(['sleep', '600'])\n"
        "print(os.getpid(), child.pid, flush=True)\nchild.wait()\n"
    )
    command = [sys.executable, RUN_PY, *SMALL, "mlp=hangs.py", "out=run"]
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as run:
        pids = next(line for line in run.stderr if line[:1].isdigit()).split()
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130

    def is_running(pid):
        try:
            return " Z " not in Path(f"/proc/{int(pid)}/stat").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not (tmp_path / "run").exists()


REPORT = """========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 2 bytes
=========     at linear_kernel(LinearArgs, bool)+0x1c0 in $PWD/a.py:21
=========     by thread (0,1,0) in block (2,0,0)
=========     Access at 0x7f0000002100 is out of bounds
=========
========= ERROR SUMMARY: 1 error"""


RUNS_THE_WORKER = 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"'  # what follows the tool's own options


@pytest.mark.parametrize(
    ("output", "ending", "verdict", "reason"),
    [
        ("========= ERROR SUMMARY: 0 errors", RUNS_THE_WORKER, "pass", None),
        ("========= ERROR SUMMARY: 0 errors", "exit 0", "error", "did not finish"),
        (REPORT, "exit 1", "fail", "reports:\n  Invalid __global__ read of size 2 bytes\n  at linear_kernel"),
        ("========= Error: Device not supported.", "exit 1", "error", "Device not supported"),
    ],
    ids=["clean", "never ran the kernel", "invalid read", "unsupported device"],
)
def test_the_sanitizers_word_counts(output, ending, verdict, reason, write_kernel, make_job, tmp_path, monkeypatch):
    tool = tmp_path / SANITIZER
    tool.write_text(f'#!/bin/sh\n[ "$PYTORCH_NO_CUDA_MEMORY_CACHING" ] || exit 9\necho "{output}"\n{ending}\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(jobs, "run_job", lambda job: Result.of(job, [Run("a.py", "pass")], Machine("CPU", {}), {}))
    variant = write_kernel("qkv", starter("qkv", "torch"), "a.py")
    (run,) = jobs.execute(make_job(variant, sanitize=True), tmp_path).result.runs
    assert (run.verdict, run.sanitized) == (verdict, verdict != "error")
    assert run.reason is None if reason is None else reason in run.reason and str(tmp_path) not in run.reason
