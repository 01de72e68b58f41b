"""The fusions' keys on the command line."""

import json
import shlex
from pathlib import Path

import pytest

from gpt2block.cli import arguments, compose
from gpt2block.cli.main import main
from gpt2block.tasks.common.variants import variants_of
from gpt2block.user_kernels.starters import starter
from gpt2block.worker import devices

SMALL = ["model=random", "width=32", "heads=2", "seq=4"]


@pytest.fixture(autouse=True)
def files(elsewhere):
    for name in ("a.py", "b.py", "my file.py"):
        Path(name).write_text(
            starter("layernorm+qkv", "torch").replace("eps, weight, bias)", "eps, weight, bias, n=1)")
        )


def names(command):
    points = compose.points(arguments.parse(shlex.split(f"impl=eager {command}")))
    return [variant.name for point in points for variant in variants_of(point.config, None)]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("layernorm_qkv=a.py params.layernorm_qkv.n=2", ["eager layernorm+qkv=a.py layernorm+qkv.n=2"]),
        ("-m layernorm+qkv=a.py,b.py", ["eager layernorm+qkv=a.py", "eager layernorm+qkv=b.py"]),
        (
            "-m layernorm+qkv=a.py params.layernorm+qkv.n=2,3",
            ["eager layernorm+qkv=a.py layernorm+qkv.n=2", "eager layernorm+qkv=a.py layernorm+qkv.n=3"],
        ),
        (
            "'vs=[{params.layernorm+qkv.n:3,layernorm+qkv:my file.py,proj+layernorm:b.py}]'",
            ["eager", "eager layernorm+qkv=my file.py proj+layernorm=b.py layernorm+qkv.n=3"],
        ),
        (
            "layernorm+qkv=a.py params.layernorm+qkv.n=2 'vs=[{qkv:b.py},{impl:hf}]'",
            ["eager layernorm+qkv=a.py layernorm+qkv.n=2", "eager qkv=b.py", "hf layernorm+qkv=a.py layernorm+qkv.n=2"],
        ),
        (
            "qkv=b.py mlp=hf params.qkv.n=2 'vs=[{layernorm+qkv:a.py}]'",
            ["eager qkv=b.py mlp=hf qkv.n=2", "eager mlp=hf layernorm+qkv=a.py"],
        ),
    ],
)
def test_the_variants_of_a_command(command, expected):
    assert names(command) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "proj+layernorm=a.py layernorm+mlp=b.py",
            "proj+layernorm=a.py and layernorm+mlp=b.py overlap: both would run",
        ),
        ("layernorm+mlp=a.py layernorm=eager impl=eager", "layernorm=eager and layernorm+mlp=a.py overlap"),
        ("vs=[{attention+proj:a.py,proj:b.py}]", "attention+proj=a.py and proj=b.py overlap"),
        ("layernorm+qkv=a.py block=b.py", "so layernorm+qkv cannot be swapped"),
        ("layernorm+qkv=a.py params.qkv.n=2", "Use params.layernorm+qkv.NAME"),
        ("layernorm+qkv=a.py task=ablate", "task=ablate swaps single stages, and layernorm+qkv is two"),
        ("layernorm+qkv=a.py task=ladder", "has no use for layernorm+qkv=a.py"),
        ("qkv+attention=a.py", "'qkv+attention' is not a key"),
    ],
)
def test_a_command_is_refused(command, message, capsys):
    assert main([*command.split(), "gpu=cpu"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_a_fusion_is_timed_and_named_in_the_table_and_the_result(capsys):
    command = ["layernorm+qkv=a.py", "params.layernorm+qkv.n=2", "gpu=cpu", "vs=none", "out=run"]
    assert main([*command, *SMALL]) == 0
    assert "layernorm+qkv (a.py)" in capsys.readouterr().out
    (run,) = json.loads(Path("run/result.json").read_text())["runs"]
    assert (run["swaps"], run["params"]) == ({"layernorm+qkv": "a.py"}, {"layernorm+qkv": {"n": 2}})
    assert run["files"]["layernorm+qkv"]["name"] == run["spans"][0]["ran_by"] == "a.py"
    assert run["spans"][0]["steps"] == ["ln_1", "qkv"] and run["spans"][0]["time"]


def test_new_writes_a_fusion_that_builds_with_the_command_that_it_prints(capsys, monkeypatch):
    monkeypatch.setattr(devices, "visible", list)
    assert main(["task=new", "stage=proj+layernorm", "lang=cuda"]) == 0
    _, *command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command[0] == "proj+layernorm=proj_layernorm.cu"
    assert main([*command, "params.proj+layernorm.tile=8", "out=built"]) == 0
    listing = Path("built/proj+layernorm.sass").read_text()
    assert "linear_kernel" in listing and "layernorm_kernel" in listing


@pytest.mark.slow
def test_three_fusions_build_in_one_block():
    files = {"layernorm+qkv": "qkv.py", "attention+proj": "attention.cu", "layernorm+mlp": "mlp.cu"}
    for key, file in files.items():
        Path(file).write_text(starter(key, "cuda" if file.endswith(".cu") else "triton"))
    assert main(["task=build", "gpu=h100", "out=built", *SMALL, *(f"{key}={file}" for key, file in files.items())]) == 0
    assert all("EXIT" in Path(f"built/{key}.sass").read_text() for key in files)
