"""exports/tiles.csv has the records of two launches of the megakernel at 1 × 128 × 768 on an H100."""

import csv
import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from rich.console import Console

from gpt2block.cli.main import main
from gpt2block.core.spec import TileRun
from gpt2block.impls.fused.trace import STAGES
from gpt2block.native.tools import ToolError
from gpt2block.profiling.capture import middle_block
from gpt2block.report import page
from gpt2block.report.load import load
from gpt2block.report.terminal import profile
from gpt2block.results.run import Run

SHORT = Path(__file__).parents[2] / "profiles/h100/short/result.json"


@pytest.fixture
def records():
    with Path(__file__).with_name("exports").joinpath("tiles.csv").open() as file:
        rows = [{name: int(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    return [TileRun(STAGES[row.pop("stage")], **row) for row in reversed(rows)]


def printed(tiles):
    """The words of each line of the terminal's table."""
    console = Console(record=True, width=100)
    console.print(profile.render(replace(load([SHORT.parent])[0], runs=(Run("fused", "pass", tiles=tiles),))))
    return [line.split() for line in console.export_text().splitlines()]


def test_one_block_is_cut_out_and_summed_up_by_stage(records):
    names = ["+".join(stages) for stages in STAGES]
    rows = [words for words in printed(middle_block(records, calls=2)) if words and words[0] in names]
    assert [(name, int(tiles)) for name, tiles, *_ in rows] == list(zip(names, (48, 48, 24, 96, 48), strict=True))
    times = [[float(word) for word in words[3:]] for words in rows]
    assert 0 < times[0][0] < 2 and times[-1][1] == pytest.approx(20.3, rel=0.03)
    assert all(start + work <= end and wait >= 0 for start, end, wait, work in times)


def test_calls_with_different_numbers_of_tiles_give_a_message(records):
    with pytest.raises(ToolError, match="2 calls ran 527 tiles"):
        middle_block(records[1:], calls=2)


def test_the_table_and_the_report_show_them(records, tmp_path):
    tiles = middle_block(records, calls=2)
    beginnings = [words[:3] for words in printed(tiles)]
    assert ["proj", "24", "24"] in beginnings and ["start", "end", "µs"] in beginnings

    document = json.loads(SHORT.read_text())
    document["runs"][0]["tiles"] = [asdict(tile) for tile in tiles]
    (tmp_path / "result.json").write_text(json.dumps(document))
    assert "<h3>Tiles</h3>" in page.write(load([tmp_path]), tmp_path).read_text()
    assert len((tmp_path / "tiles.csv").read_text().splitlines()) == 1 + len(tiles)


def test_a_run_without_a_megakernel_is_refused(capsys):
    assert main(["gpu=cpu", "profile=tiles"]) == 2
    assert "launch=single" in capsys.readouterr().err


@pytest.mark.hopper
def test_a_megakernel_traces_every_stage(tmp_path):
    assert main(["launch=single", "workload=short", "model=random", "profile=tiles", f"out={tmp_path}"]) == 0
    ours, *others = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert {tuple(tile["stages"]) for tile in ours["tiles"]} == set(STAGES)
    assert [run["tiles"] for run in others] == [None] * len(others)
