"""A command that the release ran writes the same files today, with every field that they had."""

import csv
import importlib.metadata
import json
import re
from pathlib import Path

import pytest

from tests.compatibility.commands import COMMANDS, STORED, files_in

RESULTS = STORED / "results"
FILES = json.loads((STORED / "files.json").read_text())["run"]
INSTALLED = any(importlib.metadata.distributions(name="gpt2block"))
EITHER_NUMBER = ("allowance", "tflops", "gb_per_s")  # whole in some files only by how a constant was typed
# What follows from the command alone, so also from the defaults of the keys that it leaves out.
DETERMINED = re.compile(
    r"format|ablation.*|case\..*|model.*|input|seed|name|dtype|matmul|prompt|prompt_tokens|stages\..*|device\.arch"
    r"|runs\.\d+\.(name|verdict|failed_stage|impl|launch|sanitized|timing|seeds|sha256|target"
    r"|(swaps|params|files|stages)\..*|median_us|timeline|timeline\.(source|mode)|diagnosis|all_layers"
    r"|all_layers\.tokens|spans\.\d+\.(steps\.\d+|ran_by)|cases\.\d+\.(trial|decides|crashed))"
)


def read(file):
    document = json.loads(Path(file).read_text())
    if "seconds" in document:  # its keys are progress messages, and not fields
        document["seconds"] = list(document["seconds"].values())
    if not INSTALLED:  # a bare checkout has no version of its own to record
        document.get("versions", {}).pop("gpt2block", None)
    return document


def walk(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(child, (*path, key))


def fields(document):
    """Each key path, and each again with the types that it holds other than null."""
    found = set()
    for path, value in walk(document):
        name = "".join("[]" if isinstance(key, int) else f".{key}" for key in path)
        found.add(name)
        if value is not None:
            kind = float if type(value) is int and path[-1] in EITHER_NUMBER else type(value)
            found.add(f"{name}: {kind.__name__}")
    return found


def determined(document):
    """Of a measured number or a whole record, only its presence is determined."""
    values = {".".join(map(str, path)): value for path, value in walk(document)}
    return {
        path: "present" if isinstance(value, dict) or (value and path.endswith("median_us")) else value
        for path, value in values.items()
        if DETERMINED.fullmatch(path)
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_a_released_command_writes_what_it_wrote(name, run_py):
    status, arguments = COMMANDS[name]
    run_py(f"{arguments} gpu=cpu out={name}", status)
    assert set(FILES[name]) <= set(files_in(Path(name)))
    for file in files_in(RESULTS / name):
        stored, fresh = read(RESULTS / name / file), read(Path(name, file))
        assert fields(stored) - fields(fresh) == set()
        expected, found = determined(stored), determined(fresh)
        assert {path: found.get(path, "missing") for path in expected} == expected
        assert len(fresh.get("runs", ())) == len(stored.get("runs", ()))


def test_generating_takes_a_prompt_and_gives_32_tokens_on_a_cpu(run_py):
    run_py("task=generate gpu=cpu model=random width=32 heads=2 prompt=Hello out=fresh")
    generation = read("fresh/generation.json")
    assert (generation["prompt"], len(generation["tokens"])) == ("Hello", 32)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("h100_decode", "workload=decode"),
        ("h100_tiles", "launch=single profile=tiles vs=none"),
        ("h100_timeline", "profile=nsys"),
        ("h100_counters", "profile=ncu vs=none"),
    ],
)
def test_a_result_from_a_card_keeps_its_fields(name, arguments, run_py):
    done = run_py(f"{arguments} model=random out=fresh", status=None)
    if done.returncode and re.search(r"needs Nsight|ERR_NVGPUCTRPERM", done.stderr):
        pytest.skip("needs Nsight, and the right to read counters")
    assert done.returncode == 0, done.stdout + done.stderr
    stored, fresh = read(RESULTS / name / "result.json"), read("fresh/result.json")
    assert fields(stored) - fields(fresh) == set()
    assert fresh["case"].items() >= stored["case"].items()
    assert [run["name"] for run in fresh["runs"]] == [run["name"] for run in stored["runs"]]


@pytest.mark.gpu
def test_a_ladder_keeps_its_files_columns_and_rungs(run_py):
    run_py("task=ladder ladder=layernorm model=random seq=128 out=fresh")
    assert {"ladder.csv", "ladder.png", "ladder.svg", "result.json"} <= set(files_in(Path("fresh/layernorm")))
    stored, fresh = (
        list(csv.DictReader((folder / "ladder.csv").read_text().splitlines()))
        for folder in (RESULTS / "h100_ladder", Path("fresh/layernorm"))
    )
    assert stored[0].keys() <= fresh[0].keys()
    assert [(row["stage"], row["rung"]) for row in fresh] == [(row["stage"], row["rung"]) for row in stored]
