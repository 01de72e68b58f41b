"""exports/tiles.csv has the records of two single launches at 1 × 128 × 768 on an H100."""

import csv
import json
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from gpt2block import report
from gpt2block.cli import kernels
from gpt2block.cli.main import main
from gpt2block.contract import TileRun
from gpt2block.impls.fused.trace import STAGES
from gpt2block.profiling.script import ProfileError
from gpt2block.profiling.tiles import middle_block, phases
from gpt2block.result import Run

SHORT = Path(__file__).parents[2] / "profiles/h100/short/result.json"


@pytest.fixture
def records():
    with Path(__file__).with_name("exports").joinpath("tiles.csv").open() as file:
        rows = [{name: int(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    return [TileRun(STAGES[row.pop("stage")], **row) for row in reversed(rows)]


def test_one_block_is_cut_out_and_summed_up_by_stage(records):
    found = phases(middle_block(records, calls=2))
    assert [(phase.stages, phase.tiles) for phase in found] == list(zip(STAGES, (48, 48, 24, 96, 48), strict=True))
    assert 0 < found[0].start < 2 and found[-1].end == pytest.approx(20.3, rel=0.03)
    assert all(phase.start + phase.work <= phase.end and phase.wait >= 0 for phase in found)


def test_calls_with_different_numbers_of_tiles_give_a_message(records):
    with pytest.raises(ProfileError, match="2 calls ran 527 tiles"):
        middle_block(records[1:], calls=2)


def test_the_table_and_the_report_show_them(records, tmp_path):
    tiles, console = middle_block(records, calls=2), Console(record=True, width=100)
    console.print(kernels.render(SimpleNamespace(runs=[Run("fused", "pass", tiles=tiles)])))
    beginnings = [line.split()[:3] for line in console.export_text().splitlines()]
    assert ["proj", "24", "24"] in beginnings and ["start", "end", "µs"] in beginnings

    document = json.loads(SHORT.read_text())
    document["runs"][0]["tiles"] = [asdict(tile) for tile in tiles]
    (tmp_path / "result.json").write_text(json.dumps(document))
    assert "<h3>Tiles</h3>" in report.write([tmp_path], tmp_path).read_text()
    assert len((tmp_path / "tiles.csv").read_text().splitlines()) == 1 + len(tiles)


def test_a_run_without_a_single_launch_is_refused(capsys):
    assert main(["gpu=cpu", "profile=tiles"]) == 2
    assert "launch=single" in capsys.readouterr().err


@pytest.mark.hopper
def test_a_single_launch_traces_every_stage(tmp_path):
    assert main(["launch=single", "workload=short", "model=random", "profile=tiles", f"out={tmp_path}"]) == 0
    ours, *others = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert {tuple(tile["stages"]) for tile in ours["tiles"]} == set(STAGES)
    assert [run["tiles"] for run in others] == [None] * len(others)
