import base64
import csv
import re
import subprocess
import sys
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

from gpt2block.core.errors import UsageError
from gpt2block.report.load import load
from gpt2block.tasks import report

NAMES = ["=SUM(1) <script>alert(1)</script>", r"[bold] $\nope$ $x$ -->", "_ 名前 \x07"]
COUNTERS = {
    "stages": ["mlp"],
    "duration_us": 5,
    "tensor_pct": 50,
    "bank_conflicts": 1000,
    "bound": "Synthetic bound.",
    **dict.fromkeys(("dram_pct", "l2_pct", "occupancy_pct", "stall")),
}


def write(paths, out):
    return report.write(load(paths), out)


def rows(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def headings(page):
    return re.findall(r"<h3>(.*?)</h3>", page.read_text())


def test_a_whole_report_is_self_contained_and_keeps_names_as_text(save, synthetic, tmp_path):
    traced = synthetic.timeline((NAMES[0], "layernorm qkv", 0, 10), (NAMES[1], "mlp", 5, 20))
    runs = [
        synthetic.run(name, 10 * number, timeline=traced, counters=[{"name": name, **COUNTERS}])
        for number, name in enumerate(NAMES, 1)
    ]
    ablation = {"base": NAMES[1], "alone": {"mlp": NAMES[2]}, "cumulative": {"mlp": NAMES[0]}}
    out = tmp_path / "new/out"
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        page = write([save("run", *runs, ablation=ablation, card=NAMES[1])], out)
        assert dict(matplotlib.rcParams.copy()) == before

    html, charts = page.read_text(), ("timeline", "ablation", "stages", "roofline")
    assert page == out / "report.html"
    assert headings(page) == ["Verdicts and times", "Timeline", "Ablation", "Time per stage", "Roofline", "Counters"]
    assert "<script" not in html
    assert all(escape(text) in html for text in (*NAMES, "Synthetic bound."))
    embedded = [base64.b64decode(uri.partition(",")[2]) for uri in re.findall(r'(?:src|href)="([^#].*?)"', html)]
    assert embedded == [(out / f"{chart}.svg").read_bytes() for chart in charts]
    assert all(ElementTree.fromstring(svg).tag.endswith("svg") for svg in embedded)
    assert all((out / f"{chart}.png").read_bytes().startswith(b"\x89PNG") for chart in charts)
    assert not any(bytes(tmp_path) in file.read_bytes() for file in out.iterdir())

    assert [(row["name"], row["median_us"], row["speed_up"]) for row in rows(out / "times.csv")] == [
        (f"'{NAMES[0]}", "10.0", ""),
        (NAMES[1], "20.0", "2.0"),
        (NAMES[2], "30.0", "3.0"),
    ]
    assert [row["own_us"] for row in rows(out / "kernels.csv")] == ["10.0"] * 6
    assert [row["saved_us"] for row in rows(out / "ablation.csv")] == ["-10.0", "10.0"]
    assert rows(out / "counters.csv")[0]["kernel"] == f"'{NAMES[0]}"


def test_a_wrong_result_gets_no_time_even_if_its_file_has_one(save, synthetic, tmp_path):
    profile = {"timeline": synthetic.timeline(("k", "mlp", 0, 777)), "counters": [{"name": "k", **COUNTERS}]}
    wrong = synthetic.run("a", 777, verdict="fail", failed_stage="mlp", reason="See /home/me/own.py", **profile)
    out = tmp_path / "out"
    html = write([save("run", wrong)], out).read_text()
    assert "a: fail in mlp.</b> See own.py" in html
    assert {file.name for file in out.iterdir()} == {"report.html", "times.csv", "stages.csv"}
    assert not any("777" in file.read_text() for file in out.iterdir())
    assert headings(out / "report.html") == ["Verdicts", "Stages"]


def test_a_long_sweep_gets_curves_and_the_same_bytes_without_torch(save, synthetic, tmp_path):
    for number, seq in enumerate((16, 32, 64, 128, 256)):
        candidate = synthetic.run("a", seq, verdict="fail" if seq == 64 else "pass")
        save(f"sweep/{number}", candidate, synthetic.run("b", 2 * seq), case={"seq": seq})
    here, there = tmp_path / "here", tmp_path / "there"
    write([tmp_path / "sweep"], here)
    script = (
        "import sys, pathlib; sys.modules['torch'] = None; from gpt2block.tasks.report import load, write;"
        "runs, out = map(pathlib.Path, sys.argv[1:]); write(load([runs]), out)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "sweep", there], cwd=Path(__file__).parents[2], check=True)

    files = {file.name: file.read_bytes() for file in here.iterdir()}
    assert set(files) == {"report.html", "times.csv", "stages.csv", "scaling.svg", "scaling.png"}
    assert files == {file.name: file.read_bytes() for file in there.iterdir()}
    baseline = [(row["run"], row["seq"], row["speed_up"]) for row in rows(here / "times.csv") if row["name"] == "b"]
    assert baseline[1:3] == [("sweep/1", "32", "2.0"), ("sweep/2", "64", "")]


def test_results_with_alike_labels_keep_their_own_charts(save, synthetic, tmp_path):
    cpu = {"name": "Synthetic CPU", "arch": None, "peak": None}
    runs = [save(name, synthetic.run("a", us, timing="cpu"), device=cpu) for name, us in (("A b", 20), ("a-b", 10))]
    page = write(runs, tmp_path / "out")
    assert "a in a-b against a in A b: 2.00× faster" in page.read_text()
    assert sorted(file.name for file in page.parent.glob("*.svg")) == ["0-a-b-stages.svg", "1-a-b-stages.svg"]


def test_says_when_out_cannot_be_written(save, synthetic):
    run = save("run", synthetic.run("a", 10))
    with pytest.raises(UsageError, match="cannot be written"):
        write([run], run / "result.json")


def test_a_failure_shows_its_worst_element_and_its_picture(save, synthetic, tmp_path):
    folder = save("run", synthetic.run("a", 10, verdict="fail", reason="Wrong.", diagnosis=synthetic.diagnosis()))
    page = write([folder], tmp_path / "out").read_text()
    assert "row 0, token 63, feature 5. Got NaN or infinity, expected 0.25." in page
    assert "Only &lt;tokens&gt; 32 to 63." in page
    assert "   token 0 ....\n  token 32 N+##\n" in page
