"""Entries with a chosen fault, and trials that are short enough for a CPU."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path

from gpt2block.cli.main import main
from gpt2block.leetgpu import challenge
from gpt2block.leetgpu.court import Court
from gpt2block.leetgpu.ruling import ruling
from gpt2block.result import Machine, Result

RIGHT = "right(x, output, weights, seq_len)"
STARTERS = Path(challenge.__file__).with_name("starters")
FOUR = next(trial for trial in challenge.CASES if trial.tokens == 4)
BIASES, REUSED, GUARDED = (replace(trial, tokens=3) for trial in challenge.EXTRAS[:3])
SHORT_TIMED = replace(challenge.TIMED, tokens=2)


def torch_entry(folder, body, name="entry.py"):
    """`body` becomes its solve. It can call `right`, which is the starter's, and keep things in `kept`."""
    starter = (STARTERS / "torch.py").read_text().replace("def solve(", "def right(")
    solve = textwrap.indent(textwrap.dedent(body), "    ")
    file = folder / name
    file.write_text(f"{starter}\nkept = {{}}\ndef solve(x, output, weights, seq_len):\n{solve}\n", encoding="utf-8")
    return file


def hear_here(hearing):
    """In this process, which is quicker than starting a worker."""
    Court(hearing, lambda message: None).sit()
    return Result(hearing.job, Machine("CPU", {}), tuple(ruling(hearing, entry) for entry in hearing.entries), {})


def judged(file, out, *arguments):
    """The command's exit status, and the runs that it wrote."""
    status = main(["task=judge", f"solution={file}", f"out={out}", *arguments])
    return status, json.loads((out / "result.json").read_text())["runs"]


def warnings_of(run):
    return {case["trial"]: case["where"] for case in run["cases"] if case["share"] is None or case["share"] > 1}
