"""Entries with a chosen fault, and cases that are short enough for a CPU."""

import json
import textwrap
from dataclasses import replace

from gpt2block.cli.main import main
from gpt2block.tasks.leetgpu import challenge
from gpt2block.tasks.leetgpu.challenge import STARTERS

RIGHT = "right(x, output, weights, seq_len)"
FOUR = next(case for case in challenge.CASES if case.tokens == 4)
BIASES, REUSED, GUARDED = (replace(case, tokens=3) for case in challenge.EXTRAS[:3])
SHORT_TIMED = replace(challenge.TIMED, tokens=2)


def torch_entry(folder, body, name="entry.py"):
    """`body` becomes its solve. It can call `right`, which is the starter's, and keep things in `kept`."""
    starter = (STARTERS / "torch.py").read_text().replace("def solve(", "def right(")
    solve = textwrap.indent(textwrap.dedent(body), "    ")
    file = folder / name
    file.write_text(f"{starter}\nkept = {{}}\ndef solve(x, output, weights, seq_len):\n{solve}\n", encoding="utf-8")
    return file


def judged(file, out, *arguments):
    """The command's exit status, and the runs that it wrote."""
    status = main(["task=judge", f"solution={file}", f"out={out}", *arguments])
    return status, json.loads((out / "result.json").read_text())["runs"]


def warnings_of(run):
    return {case["trial"]: case["where"] for case in run["cases"] if case["share"] is None or case["share"] > 1}
