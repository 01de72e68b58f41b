"""Counters side by side: on measured ones, and on made-up ones for the newer fields.

`ladders/` has a rung and its library from two of release 0.1.0's ladders on an H100. Those in `profiles/` would not do,
since `make profiles` replaces them.
"""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from gpt2block.cli.main import main
from gpt2block.report.differences import by_stage
from gpt2block.report.terminal import profile
from gpt2block.results.result import Result
from gpt2block.results.run import Counters, Run, SourceLine

LADDERS = Path(__file__).parent / "ladders"
WHOLE = "layernorm+qkv+attention+proj+mlp"


def stored(ladder):
    return Result.from_json((LADDERS / f"{ladder}.json").read_bytes())


def kernel(stages, us=10, **fields):
    return Counters("k", tuple(stages.split("+")), us, 0, 0, 0, 50, 0, None, "A cause.", **fields)


def run_of(*kernels, name="mine"):
    return Run(name, "pass", counters=kernels, impl="eager")


def shown(result, width=100):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(profile.render(result))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_the_worst_stage_and_its_known_fault_come_first():
    worst, *_ = by_stage(*stored("gemm_16bit").runs)
    assert (worst.title, len(worst.ours)) == ("mlp", 2)
    assert [found.title for found in worst.differences[:3]] == ["time", "bank conflicts", "tensor cores busy"]


@pytest.mark.parametrize(
    ("ours", "titles"),
    [
        ("layernorm qkv attention proj layernorm mlp", "ln_1 qkv attention proj ln_2 mlp"),
        ("layernorm+qkv attention proj layernorm+mlp mlp", "layernorm+qkv attention proj layernorm+mlp"),
        ("layernorm qkv attention proj proj+layernorm mlp", "ln_1 qkv attention proj+layernorm mlp"),
        ("attention layernorm qkv attention+proj layernorm mlp", "ln_1 qkv attention+proj ln_2 mlp"),
        ("layernorm+qkv+attention+proj mlp", "layernorm+qkv+attention+proj+layernorm mlp"),
        (WHOLE, "whole block"),
    ],
)
def test_stages_are_joined_where_a_kernel_spans_them(ours, titles):
    theirs = run_of(*map(kernel, ("layernorm", "qkv", "attention", "proj", "layernorm", "mlp")))
    stages = by_stage(run_of(*map(kernel, ours.split())), theirs)
    assert sorted(word for stage in stages for word in stage.title.split()) == sorted(titles.split())
    assert sum(len(stage.ours) for stage in stages) == len(ours.split())
    assert sum(len(stage.theirs) for stage in stages) == 6


def test_a_result_without_the_newer_counters_is_shown():
    result = stored("attention")
    assert {found.l2_bytes for run in result.runs for found in run.counters} == {None}
    lines = shown(result)
    assert [line for line in lines if "differences first" in line] == ["attention: the largest differences first"]
    assert any(line.startswith("tensor cores busy 0%") for line in lines)


def test_the_table_and_the_csv_files(tmp_path):
    line = SourceLine("mine.cu", 12, "=[b]x[i] += y;", 61.5, "lg_throttle")
    ours = kernel(WHOLE, 40, l2_bytes=9 * 10**8, registers=32, stalls={"lg_throttle": 80}, lines=(line,))
    theirs = kernel(WHOLE, 10, l2_bytes=3 * 10**7, registers=40, stalls={"gmma": 20, "lg_throttle": 5})
    runs = run_of(ours, name="[/red]mine"), run_of(theirs, name="libs")
    result = replace(stored("attention"), runs=runs)
    lines = shown(result)
    start = lines.index("time 40.0 µs 10.0 µs 4.0×")
    assert lines[start + 1 : start + 3] == ["L2 traffic 900.0 MB 30.0 MB 30.0×", "lg_throttle stalls 80% 5%"]
    assert "62% mine.cu:12 lg_throttle =[b]x[i] += y;" in lines[start:]

    (file := tmp_path / "result.json").write_text(result.to_json())
    assert json.loads(file.read_text())["runs"][0]["counters"][0]["lines"][0]["line"] == 12
    assert main(["task=report", f"runs={file}", f"out={tmp_path / 'report'}"]) == 0

    def rows(table):
        return list(csv.DictReader((tmp_path / f"report/{table}.csv").read_text().splitlines()))

    assert [rows("differences")[1][column] for column in ("measure", "candidate")] == ["L2 traffic", "900000000"]
    assert rows("source_lines")[0]["text"] == "'=[b]x[i] += y;"
    assert rows("counters")[1]["stalls"] == "gmma=20.0 lg_throttle=5.0"
