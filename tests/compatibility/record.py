"""Wrote format_1/ at commit b134099, as `python -m tests.compatibility.record`. It refuses to write it again."""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import torch

import gpt2block
from gpt2block.cli.main import main
from tests.compatibility.commands import (
    COMMANDS,
    ROOT,
    STAGES,
    STORED,
    cache_gpt2,
    files_in,
    furnish,
    run_py,
    tiny_model,
)

RESULTS = STORED / "results"
RUNGS = {"layernorm": "warp", "qkv": "registers", "attention": "online"}
OPTIONS = {"layernorm": "triton", "proj": "kernels/tunable.py", "params": {"proj": {"gain": 2}}}


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def starters():
    for lang in ("torch", "triton", "cuda"):
        for stage in (*STAGES, "block", "solve"):
            assert main(["task=new", f"stage={stage}", f"lang={lang}", f"out={STORED}/starters/{lang}"]) == 0
    for stage, rung in RUNGS.items():
        assert main(["task=new", f"stage={stage}", f"{stage}=ladder.{rung}", f"out={STORED}/starters/ladder"]) == 0


def cpu_results(hub_cache):
    """Gives the names of the files that each command wrote."""
    written = {}
    for name, (status, arguments) in COMMANDS.items():
        done = run_py(f"{arguments} gpu=cpu out={name}", hub_cache)
        assert done.returncode == status, done.stdout + done.stderr
        written[name] = files_in(Path(name))
        for file in written[name]:
            if Path(file).name in ("result.json", "generation.json"):
                copy(Path(name, file), RESULTS / name / file)
    return written


def h100_results():
    """Copies from profiles/, of which two lose some runs and tiles."""
    source = ROOT / "profiles/h100"
    for name in ("counters", "decode"):
        copy(source / name / "result.json", RESULTS / f"h100_{name}/result.json")
    for file in ("result.json", "ladder.csv"):
        copy(source / "ladder/layernorm" / file, RESULTS / "h100_ladder" / file)
    prefill, tiles = (json.loads((source / name / "result.json").read_text()) for name in ("prefill", "tiles"))
    del prefill["runs"][2:], tiles["runs"][1:]
    tiles["runs"][0]["tiles"] = tiles["runs"][0]["tiles"][::25]
    for name, document in {"h100_timeline": prefill, "h100_tiles": tiles}.items():
        (RESULTS / name).mkdir()
        (RESULTS / name / "result.json").write_text(json.dumps(document, indent=1) + "\n")


def reports():
    """Stores the tables of one report on everything, and gives the names of the files of each result's own."""
    assert main(["task=report", f"runs={RESULTS}", "out=reports/all"]) == 0
    for table in Path("reports/all").glob("*.csv"):
        copy(table, STORED / "tables" / table.name)
    names = sorted({file.relative_to(RESULTS).parts[0] for file in RESULTS.rglob("result.json")})
    for name in names:
        assert main(["task=report", f"runs={RESULTS / name}", f"out=reports/{name}"]) == 0
    return {name: files_in(Path("reports", name)) for name in names}


def pickles():
    folder, ids = STORED / "pickles", torch.tensor([[3, 1, 4, 1, 5, 9]])
    folder.mkdir()
    model = tiny_model(n_embd=16, n_head=1, n_layer=2, n_inner=16, n_positions=8)

    @torch.no_grad()
    def logits():
        return model(ids).logits

    answers = {"ids": ids, "stock": logits()}
    torch.save(gpt2block.patch(model), folder / "uncalled.pt")
    answers["uncalled"] = logits()

    gpt2block.patch(model, impl="eager")
    answers["called"] = logits()
    with warnings.catch_warnings(action="ignore"):
        model(ids)  # falls back for the gradients, which the model remembers
    torch.save(model, folder / "called.pt")

    gpt2block.patch(model, "eager", matmul="fp32", launch="chain", **OPTIONS)
    answers["options"] = logits()
    torch.save(model, folder / "options.pt")
    torch.save(answers, folder / "logits.pt")


if __name__ == "__main__":
    STORED.mkdir()
    starters()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        furnish(Path())
        cache_gpt2(Path("hub"))
        by_command = cpu_results(Path("hub").absolute())
        h100_results()
        (STORED / "files.json").write_text(json.dumps({"run": by_command, "report": reports()}, indent=1) + "\n")
        pickles()
