"""Every result that the release wrote opens whole in `task=report`."""

import csv
import html
import json
import re
from decimal import Decimal
from pathlib import Path

import pytest

from gpt2block.cli.main import main
from tests.compatibility.commands import STORED, files_in

RESULTS = STORED / "results"
FILES = json.loads((STORED / "files.json").read_text())["report"]
# The columns that the page shows, by table.
SHOWN = {
    "times": ("name", "verdict", "median_us", "low_us", "high_us", "plain_us", "error", "failed_stage", "reason"),
    "stages": ("stages", "ran_by"),
    "kernels": ("kernel", "start_us", "duration_us", "own_us", "gap_us"),
    "counters": ("kernel", "duration_us", "occupancy_pct", "bank_conflicts", "stall", "bound"),
    "ablation": ("median_us", "saved_us", "outcome"),
}


def parsed(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def rows_of(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return [{column: parsed(cell) for column, cell in row.items()} for row in csv.DictReader(stream)]


def released_rows(table, name):
    return [row for row in rows_of(STORED / f"tables/{table}.csv") if row["run"].partition("/")[0] == name]


class Page:
    """`value in page` if the page has that text, or that number rounded to within a fifth of itself."""

    def __init__(self, file):
        body = file.read_text(encoding="utf-8").partition("<body")[2]
        self.text = html.unescape(re.sub(r"<[^>]*>", " ", body))
        found = re.findall(r"-?\d[\d,]*(?:\.\d+)?(?:e[+-]\d\d\b)?", self.text.replace("−", "-"))
        self.numbers = [Decimal(text.replace(",", "")) for text in found]

    def __contains__(self, value):
        if isinstance(value, str):
            return value in self.text
        return any(
            abs(float(number) - value) <= min(0.51 * 10.0 ** number.as_tuple().exponent, 0.2 * abs(value))
            for number in self.numbers
        )


@pytest.mark.parametrize("name", FILES)
def test_a_released_result_opens_whole(name):
    assert main(["task=report", f"runs={RESULTS / name}", "out=report"]) == 0
    assert set(FILES[name]) <= set(files_in(Path("report")))

    page = Page(Path("report/report.html"))
    for table in (Path(file).stem for file in FILES[name] if file.endswith(".csv")):
        for released, row in zip(released_rows(table, name), rows_of(Path(f"report/{table}.csv")), strict=True):
            assert {column: row.get(column) for column in released} == pytest.approx(released)
            assert [column for column in SHOWN.get(table, ()) if released[column] not in page] == [], released

    for file in (RESULTS / name).rglob("result.json"):
        subject = json.loads(file.read_text())["runs"][0]
        expected = [span["time"]["median_us"] for span in subject["spans"] if span["time"]]
        if diagnosis := subject["diagnosis"]:
            expected += [diagnosis["got"], diagnosis["expected"], *diagnosis["patterns"], *diagnosis["picture"]]
        assert [value for value in expected if value not in page] == []


def test_a_result_from_before_the_cache_and_repacking_is_the_same_case(capsys):
    document = json.loads((RESULTS / "defaults/result.json").read_text())
    del document["case"]["context"], document["case"]["repack"]
    Path("older.json").write_text(json.dumps(document))
    assert main(["task=report", f"runs=older.json,{RESULTS / 'defaults'}", "out=report"]) == 0
    assert "no change" in capsys.readouterr().out
    assert {(row["context"], row["workload"]) for row in rows_of(Path("report/times.csv"))} == {(0, "")}
