from types import SimpleNamespace
from unittest import mock

import pytest

from gpt2block.report import tables
from gpt2block.report.load import load
from gpt2block.tasks.report import ReportConfig, run


def comparisons(paths):
    lines = []
    with mock.patch("gpt2block.tasks.report.write"):
        run(ReportConfig(runs=[str(path) for path in paths]), None, SimpleNamespace(line=lines.append))
    return lines


@pytest.mark.parametrize(
    ("us", "spread", "outcome"),
    [(50, 0.5, "2.00× faster"), (125, 0.5, "1.25× slower"), (90, 10, "no change"), (98.5, 0, "no change")],
)
def test_two_runs_of_one_case(save, synthetic, us, spread, outcome):
    runs = [save("old", synthetic.run("a", 100)), save("new", synthetic.run("b", us, spread))]
    assert comparisons(runs) == [f"b in new against a in old: {outcome} ({us:.1f} µs against 100.0 µs)."]


def test_compares_shared_baselines_and_says_when_the_cards_differ(save, synthetic):
    old = save("old", synthetic.run("a", 100), synthetic.run("libs", 200), card="One")
    new = save("new", synthetic.run("a", 50), synthetic.run("hf", 300), synthetic.run("libs", 200), card="Two")
    candidate, baseline = comparisons([old, new])
    assert candidate.endswith("The cards differ: Two against One.")
    assert baseline.startswith("libs in new against libs in old: no change")


def test_a_run_without_a_graph_is_compared_by_plain_calls(save, synthetic):
    runs = [save("old", synthetic.run("a", 100)), save("new", synthetic.run("a", 300, timing="stream"))]
    assert comparisons(runs)[0].endswith("2.00× slower (400.0 µs against 200.0 µs, as plain calls).")


@pytest.mark.parametrize(
    ("changes", "why"), [({"verdict": "fail"}, "the verdict in new is fail"), ({"time": None}, "were not both timed")]
)
def test_a_wrong_or_untimed_run_is_not_compared(save, synthetic, changes, why):
    (line,) = comparisons([save("old", synthetic.run("a", 100)), save("new", synthetic.run("a", 50, **changes))])
    assert why in line
    assert "µs" not in line


def test_different_cases_are_not_compared(save, synthetic, tmp_path):
    runs = [save(f"sweep/{seq}", synthetic.run("a", seq), case={"seq": seq}) for seq in (32, 64)]
    assert comparisons([tmp_path / "sweep"]) == []
    assert comparisons(runs)[0].endswith("their cases differ: seq=32 against seq=64.")


def test_a_swap_is_credited_against_the_block_without_it(save, synthetic):
    times = {"base": 100, "qkv": 80, "mlp": 100, "both": 40}
    runs = [*(synthetic.run(name, us) for name, us in times.items()), synthetic.run("proj", 1, verdict="fail")]
    alone = {"qkv": "qkv", "proj": "proj", "mlp": "mlp"}
    ablation = {"base": "base", "alone": alone, "cumulative": {"qkv": "qkv", "mlp": "both"}}
    (result,) = load([save("run", *runs, ablation=ablation)])
    columns = ("against", "saved_us", "saved_low_us", "saved_high_us", "outcome")
    assert [tuple(row[column] for column in columns) for row in tables.ablation(result)] == [
        ("base", 20, 19, 21, "1.25× faster"),
        ("base", None, None, None, "fail"),
        ("base", 0, -1, 1, "no change"),
        ("base", 20, 19, 21, "1.25× faster"),
        ("qkv", 40, 39, 41, "2.00× faster"),
    ]
    assert [run.name for run in result.main_runs] == ["base", "proj"]
