import json

import pytest

from gpt2block import report
from gpt2block.job import Contender
from gpt2block.report.load import load
from gpt2block.result import Machine, Rates, Result, Run, SpanResult, Time, to_json


def test_reads_back_what_a_run_writes(make_job, tmp_path):
    time, rates = Time(2.0, (1.0, 3.0), (1.0, 2.0, 3.0)), Rates(1.0, 2.0, None, None)
    spans = (SpanResult(("ln_1", "qkv"), "eager", None, time, rates),)
    runs = (Run("a", "pass", spans=spans, timing="cpu", time=time, rates=rates), Run("b", "unsupported", "No."))
    job = make_job(Contender("a", "eager", {"mlp": "triton"}, params={"mlp": {"tile": 64}}), Contender("b", "hf"))
    (tmp_path / "result.json").write_text(to_json(Result(job, Machine("CPU", {"torch": "2"}), runs, {})))

    (record,) = load([tmp_path])
    assert (record.runs, record.case, record.architecture) == (runs, job.case, job.model.architecture)
    assert record.request.settings == {"impl": "eager", "mlp": "triton", "launch": "auto", "params.mlp.tile": 64}


def test_finds_runs_sweeps_and_files_in_order_under_short_labels(save, synthetic, tmp_path):
    for name in ("sweep/10", "sweep/9", "old/run", "new/run", "alone"):
        save(name, synthetic.run("a", 10))
    renamed = (tmp_path / "alone/result.json").rename(tmp_path / "kept.json")
    paths = [tmp_path / "sweep", tmp_path / "old", tmp_path / "new/run/result.json", renamed, renamed]
    expected = ["sweep/9", "sweep/10", "old/run", "new/run", "kept.json", "kept.json #2"]
    assert [record.label for record in load(paths)] == expected


def test_says_when_there_is_nothing_to_read(tmp_path):
    for paths, message in (([], "no runs"), ([tmp_path / "typo"], "does not exist"), ([tmp_path], "holds no result")):
        with pytest.raises(ValueError, match=message):
            report.write(paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 1, "ru', "is not JSON"),
        (b"\x89PNG\xff", "is not JSON"),
        (b"[]", ".format is missing"),
        (b'{"format": 2}', "has format 2.*Upgrade"),
        (b'{"format": 1, "runs": []}', "at least one run"),
    ],
)
def test_refuses_a_file_that_is_not_a_result(tmp_path, content, message):
    (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        report.comparisons([tmp_path])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.pop("case"), r"\.case is missing"),
        (lambda file: file["runs"][0].update(verdict="fine"), r"\.runs\[0\]\.verdict is 'fine'.*one of pass"),
        (lambda file: file["runs"][0]["time"].update(median_us="10"), "median_us is '10'.*a finite number"),
        (lambda file: file["runs"][0]["time"].update(median_us=float("nan")), "median_us is nan"),
        (lambda file: file["runs"][0]["time"].update(median_us=0, interval_us=[0, 0]), "above zero"),
        (lambda file: file["runs"][0]["time"].update(interval_us=[1]), "a list of 2"),
        (lambda file: file["runs"][0]["spans"][0].update(steps=["conv"]), "known steps"),
        (lambda file: file["runs"][0].update(timeline={"source": "nsys"}), r"timeline\.mode is missing"),
        (lambda file: file["runs"].append(file["runs"][0]), "unique"),
        (lambda file: file["device"]["peak"].update(gb_per_s=0), "peak.*above zero"),
        (lambda file: file.update(ablation={"base": "b", "alone": {}, "cumulative": {}}), "ablation is 'b'"),
    ],
)
def test_names_the_field_that_is_malformed(save, synthetic, damage, message):
    file = save("run", synthetic.run("a", 10)) / "result.json"
    document = json.loads(file.read_text())
    damage(document)
    file.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        load([file])


@pytest.mark.parametrize("damage", [{"shape": [1, 0, 8]}, {"cell": [0, 1]}, {"picture": []}, {"picture": ["?"]}])
def test_names_a_diagnosis_that_cannot_be_drawn(save, synthetic, damage):
    folder = save("run", synthetic.run("a", 10, verdict="fail", diagnosis=synthetic.diagnosis(**damage)))
    with pytest.raises(ValueError, match=r"\.runs\[0\]\.diagnosis"):
        load([folder])
