"""The files that the release's `task=new` wrote still build and pass."""

import json
from pathlib import Path

import pytest
import torch

import gpt2block
from gpt2block.cli.main import main
from gpt2block.contract import Unsupported
from tests.compatibility.commands import STAGES, tiny_model

PYTHON = [
    {stage: f"starters/torch/{stage}.py" for stage in STAGES},
    {"block": "starters/torch/block.py"},
    {stage: f"starters/triton/{stage}.py" for stage in STAGES} | {"params.attention.block_m": 32},
    {"block": "starters/triton/block.py"},
]
CUDA = {
    "stages": {stage: f"starters/cuda/{stage}.cu" for stage in STAGES} | {"params.attention.warps": 8},
    "block": {"block": "starters/cuda/block.cu"},
    "rungs": {stage: f"starters/ladder/{stage}.cu" for stage in ("layernorm", "qkv", "attention")},
}


def files_of(overrides):
    return {key: file for key, file in overrides.items() if not key.startswith("params.")}


def assert_all_pass(contenders, case, run_py):
    """In one worker, each as an opponent of eager."""
    braces = ("{" + ",".join(f"{key}:{value}" for key, value in overrides.items()) + "}" for overrides in contenders)
    run_py(f"impl=eager {case} vs=[{','.join(braces)}] out=run")
    _, *runs = json.loads(Path("run/result.json").read_text())["runs"]
    for overrides, run in zip(contenders, runs, strict=True):
        assert run["verdict"] == "pass", f"{run['name']}: {run['reason']}"
        files = files_of(overrides)
        assert run["stages"] == {stage: files.get("block") or files.get(stage, "eager") for stage in STAGES}


def test_the_python_starters_pass_on_a_cpu(run_py):
    assert_all_pass(PYTHON, "gpu=cpu width=16 heads=1 seq=5", run_py)


@pytest.mark.parametrize("name", CUDA)
def test_the_cuda_starters_build(name):
    assert main(["task=build", "gpu=h100", "out=built", *(f"{key}={value}" for key, value in CUDA[name].items())]) == 0
    for key in files_of(CUDA[name]):
        assert "EXIT" in Path(f"built/{key}.sass").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["task=verify dtype=bf16", "dtype=fp16 causal=false"])
def test_every_starter_passes_on_a_card(case, run_py):
    assert_all_pass([*PYTHON, *CUDA.values()], f"{case} width=128 batch=2 seq=33", run_py)


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["torch/solution.py", "triton/solution.py", "cuda/solution.cu"])
def test_a_leetgpu_starter_passes_on_a_card(entry, run_py):
    """On a CPU, test_results.py judges the first. The second takes minutes there."""
    run_py(f"task=judge solution=starters/{entry} vs=none out=run")
    (run,) = json.loads(Path("run/result.json").read_text())["runs"]
    assert (run["verdict"], run["timing"]) == ("pass", "stream")


@pytest.mark.gpu
def test_a_cuda_kernel_is_given_bounds_only_if_it_exports_the_released_symbol():
    """The bounds hide no key, so the starter is right although it ignores them."""
    starter, bounded = Path("starters/cuda/attention.cu"), Path("bounded.cu")
    bounded.write_text(starter.read_text() + 'extern "C" int attention_takes_bounds() { return 1; }\n')
    source = tiny_model(n_embd=128, n_head=2, n_layer=1).transformer.h[0].cuda()
    x, length = torch.randn(2, 9, 128, device="cuda"), torch.full((2,), 9, device="cuda", dtype=torch.int32)
    with pytest.raises(Unsupported):
        gpt2block.from_hf(source, "eager", attention=str(starter))(x, length=length)
    block = gpt2block.from_hf(source, "eager", attention=str(bounded))
    torch.testing.assert_close(block(x, length=length), block(x))
