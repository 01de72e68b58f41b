import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

from gpt2block.cli.main import main
from gpt2block.core.errors import UsageError
from gpt2block.report.load import load
from gpt2block.results.job import Variant
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Rates, Run, SpanResult, Time

RELEASED = Path(__file__).parents[1] / "compatibility/format_1/results"


def test_reads_back_what_a_run_writes(make_job, tmp_path):
    time, rates = Time(2.0, (1.0, 3.0), (1.0, 2.0, 3.0)), Rates(1.0, 2.0, None, None)
    spans = (SpanResult(("ln_1", "qkv"), "eager", None, time, rates),)
    runs = (Run("a", "pass", spans=spans, timing="cpu", time=time, rates=rates), Run("b", "unsupported", "No."))
    job = make_job(Variant("a", "eager", {"mlp": "triton"}, params={"mlp": {"tile": 64}}), Variant("b", "hf"))
    (tmp_path / "result.json").write_text(Result.of(job, runs, Machine("CPU", {"torch": "2"}), seconds={}).to_json())

    (result,) = load([tmp_path])
    candidate = replace(runs[0], impl="eager", swaps={"mlp": "triton"}, params={"mlp": {"tile": 64}})
    assert result.runs == (candidate, replace(runs[1], impl="hf"))
    assert (result.case, result.hparams) == (job.case, job.model.hparams)
    assert result.choices == {"impl": "eager", "mlp": "triton", "launch": "auto", "params.mlp.tile": 64}


def test_finds_runs_sweeps_and_files_in_order_under_short_labels(save, synthetic, tmp_path):
    for name in ("sweep/10", "sweep/9", "old/run", "new/run", "alone"):
        save(name, synthetic.run("a", 10))
    renamed = (tmp_path / "alone/result.json").rename(tmp_path / "kept.json")
    paths = [tmp_path / "sweep", tmp_path / "old", tmp_path / "new/run/result.json", renamed, renamed]
    expected = ["sweep/9", "sweep/10", "old/run", "new/run", "kept.json", "kept.json #2"]
    assert [result.label for result in load(paths)] == expected


def test_says_when_there_is_nothing_to_read(tmp_path, capsys):
    messages = {"[]": "needs runs=", tmp_path / "typo": "does not exist", tmp_path: "holds no result"}
    for runs, message in messages.items():
        assert main(["task=report", f"runs={runs}", f"out={tmp_path / 'out'}"]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 1, "ru', "is not JSON"),
        (b"\x89PNG\xff", "is not JSON"),
        (b"[]", "Expected `object`, got `array`"),
        (b'{"format": 2}', "has format 2.*Upgrade"),
        (b'{"format": 1, "runs": []}', r"length >= 1 - at `\$\.runs`"),
    ],
)
def test_refuses_a_file_that_is_not_a_result(tmp_path, content, message):
    (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(UsageError, match=f"{re.escape(str(tmp_path))}/result.json .*{message}"):
        load([tmp_path])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.pop("case"), "missing required field `case`"),
        (lambda file: file.update(format=0), r"\.format` is 0"),
        (lambda file: file["runs"][0].pop("impl"), r"\.runs\[0\]\.impl` is missing"),
        (lambda file: file["runs"][0].update(verdict="fine"), r"'fine'.*\.runs\[0\]\.verdict"),
        (lambda file: file["runs"][0]["time"].update(median_us="10"), r"`float`, got `str`.*time\.median_us"),
        (lambda file: file["runs"][0]["time"].update(median_us=math.nan), r"time\.median_us"),
        (lambda file: file["runs"][0]["time"].update(median_us=0, interval_us=[0, 0]), r"above zero.*\[0\]\.time"),
        (lambda file: file["runs"][0]["time"].update(interval_us=[1]), r"length 2.*time\.interval_us"),
        (lambda file: file["runs"][0]["spans"][0].update(steps=["conv"]), r"known steps.*spans\[0\]"),
        (lambda file: file["runs"][0].update(timeline={"source": "nsys"}), r"field `mode`.*\.timeline"),
        (lambda file: file["runs"].append(file["runs"][0]), r"\.runs` should be unique"),
        (lambda file: file["device"]["peak"].update(gb_per_s=0), r"> 0.*peak\.gb_per_s"),
        (lambda file: file.update(ablation={"base": "b", "alone": {}, "cumulative": {}}), "ablation` names 'b'"),
        (lambda file: file["model"].update(n_embd="wide"), "n_embd"),
    ],
)
def test_names_the_field_that_is_malformed(save, synthetic, damage, message):
    file = save("run", synthetic.run("a", 10)) / "result.json"
    document = json.loads(file.read_text())
    damage(document)
    file.write_text(json.dumps(document))
    with pytest.raises(UsageError, match=f"{re.escape(str(file))} is not a valid result: .*{message}"):
        load([file])


def floats_in(value, field=None):
    """Each float's container, its key there and its field's name. A list's first object stands for the others."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value[:2]):
        name = key if isinstance(key, str) else field
        if isinstance(item, float):
            yield value, key, name
        elif isinstance(item, dict | list) and key not in (1, "seconds"):
            yield from floats_in(item, name)


@pytest.mark.parametrize("name", ["h100_counters", "h100_tiles", "h100_timeline", "judge", "layers", "verdicts"])
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 10**400], ids=["nan", "inf", "-inf", "huge"])
def test_names_any_number_that_is_not_finite(name, number, tmp_path):
    document = json.loads(min((RELEASED / name).rglob("result.json")).read_text())
    for run in document["runs"]:
        run["tiles"] = run["tiles"] and run["tiles"][:1]
    for container, key, field in floats_in(document):
        original, container[key] = container[key], number
        (tmp_path / "result.json").write_text(json.dumps(document))
        with pytest.raises(UsageError, match=field):
            load([tmp_path])
        container[key] = original


@pytest.mark.parametrize("damage", [{"shape": [1, 0, 8]}, {"cell": [0, 1]}, {"picture": []}, {"picture": ["?"]}])
def test_names_a_diagnosis_that_cannot_be_drawn(save, synthetic, damage):
    folder = save("run", synthetic.run("a", 10, verdict="fail", diagnosis=synthetic.diagnosis(**damage)))
    with pytest.raises(UsageError, match=r"\.runs\[0\]\.diagnosis"):
        load([folder])
