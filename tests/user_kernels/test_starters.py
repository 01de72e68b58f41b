import shlex

import pytest
import torch

from gpt2block.cli import arguments, compose
from gpt2block.cli.main import main
from gpt2block.core.family import STAGES
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.results.job import Model
from gpt2block.tasks import TASKS
from gpt2block.tasks.leetgpu.challenge import ChallengeCase, enter
from gpt2block.tasks.leetgpu.measure import Checker, ProblemMaker, Solver
from gpt2block.user_kernels.starters import starter
from gpt2block.worker import devices

KEYS = (*STAGES, "block")
RAGGED = Model("random", GPT2Architecture(40, 2))  # no size is a power of two


@pytest.mark.parametrize("lang", ["torch", "triton"])
@pytest.mark.parametrize("key", KEYS)
def test_a_starter_is_right_on_the_cpu(key, lang, write_kernel, make_job, run_here):
    variant = write_kernel(key, starter(key, lang), preamble="")
    case = {"seq": 67, "causal": True} if key == "attention" else {"seq": 17, "causal": key != "block"}
    run = run_here(make_job(variant, model=RAGGED, thorough=lang == "torch", **case))["mine.py"]
    assert run.verdict == "pass", run.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "causal"), [("bf16", True), ("fp16", False), ("fp32", True)])
@pytest.mark.parametrize("lang", ["torch", "triton", "cuda"])
@pytest.mark.parametrize("key", KEYS)
def test_a_starter_is_right_and_timed_on_a_gpu(key, lang, dtype, causal, write_kernel, make_job, run_here):
    variant = write_kernel(key, starter(key, lang), "mine.cu" if lang == "cuda" else "mine.py", preamble="")
    job = make_job(variant, gpu=True, dtype=dtype, causal=causal, timed=True, thorough=dtype == "bf16")
    run = run_here(job)[variant.name]
    assert (run.verdict, run.timing) == ("pass", "graph"), run.reason


@pytest.mark.parametrize("lang", ["torch", "triton", "cuda"])
def test_new_prints_a_command_that_names_its_file_and_never_overwrites(lang, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(devices, "visible", list)
    command = ["task=new", "stage=MLP", f"lang={lang}", "out=my kernels"]
    assert main(command) == 0
    (file,) = (tmp_path / "my kernels").iterdir()
    assert (file.stem, file.read_text()) == ("mlp", starter("mlp", lang))
    _, *printed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    (point,) = compose.points(arguments.parse([*printed, "model=random"]))
    prepared = TASKS[point.config.task.name].prepare(point.config)
    assert (prepared.variant if lang == "cuda" else prepared.variants[0]).swaps["mlp"].path == file

    file.write_text("edited")
    assert main(command) == 2
    assert file.read_text() == "edited"


def test_the_triton_entry_for_leetgpu_is_the_block_starter_and_is_right(tmp_path):
    assert main(["task=new", "stage=solve", f"out={tmp_path}"]) == 0
    file = tmp_path / "solution.py"
    assert file.read_text().startswith(starter("block", "triton")) and "def solve" not in starter("block", "triton")
    problem = ProblemMaker(torch.device("cpu")).draw(ChallengeCase("biases", 3, biases=True), seed=0)
    assert Checker().check(Solver(enter("mine", file, "triton", None), interpreted=True), problem).passed
