"""The commands whose output is stored, and the folder that they are typed in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
STORED = HERE / "format_1"
STAGES = ("layernorm", "qkv", "attention", "proj", "mlp")

OPPONENTS = (
    "{attention:eager,qkv:kernels/raising.py}",
    "{attention:eager,proj:kernels/tunable.py,params.proj.gain:1}",
    "{block:starters/torch/block.py}",
    "{attention:eager,launch:single}",
    "cuda",
)
# By the folder that holds the output: the exit status, and the arguments. Each also gets gpu=cpu.
COMMANDS = {
    "defaults": (0, ""),
    "verdicts": (1, f"task=verify width=64 seq=9 attention=kernels/unmasked.py vs=[{','.join(OPPONENTS)}]"),
    "profiled": (0, "profile=torch vs=none model=random width=32 heads=2 batch=2 seq=5 causal=false seed=3 timeout=99"),
    "ablation": (0, "task=ablate impl=hf layer=1 seq=8 dtype=fp32 matmul=fp32 launch=chain"),
    "layers": (0, "task=verify layer=all seq=8 sanitize=false"),
    "sweep": (0, "-m workload=decode,leetgpu width=64 seq=1 vs=none hydra/launcher=basic hydra.job.chdir=false"),
    "judge": (0, "task=judge solution=starters/torch/solution.py vs=none"),
    "generate": (0, "task=generate tokens=3"),
}


def furnish(folder):
    """A user's folder: their kernels, and the starters that the release wrote for them."""
    shutil.copytree(HERE / "kernels", folder / "kernels")
    shutil.copytree(STORED / "starters", folder / "starters")


def tiny_model(**sizes):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, bos_token_id=0, eos_token_id=0, **sizes))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def cache_gpt2(cache):
    """Puts a tiny model where `model=auto` looks for GPT-2, so that a default run is quick and needs no hub."""
    repository, revision = cache / "models--openai-community--gpt2", "0" * 40
    tiny_model(n_embd=32, n_head=2, n_layer=7).save_pretrained(repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)


def run_py(arguments, hub_cache, root=ROOT):
    """`python run.py` in the current folder, offline."""
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(hub_cache)}
    command = [sys.executable, root / "run.py", *arguments.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
