from dataclasses import replace

import pytest

from gpt2block.report import series
from gpt2block.report.load import load
from gpt2block.results.history import History
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Run, SpanResult, Time
from gpt2block.tasks import report


def timed(name, us, spread=0.01):
    if us is None:
        return Run(name, "fail", "Wrong.")
    time = Time(us, (us * (1 - spread), us * (1 + spread)), (us,))
    return Run(name, "pass", timing="cpu", time=time, spans=(SpanResult(("qkv",), name, None, time),))


@pytest.fixture
def add(make_job):
    history = History("today")

    def one(us, baseline=50, spread=0.01, **case):
        runs = timed("eager", us, spread), timed("hf", baseline)
        return history.add(Result.of(make_job("eager", "hf", **case), runs, Machine("CPU", {}), {}))

    return one


def test_an_attempt_is_set_against_the_last_that_has_a_time_and_the_best_on_its_case(add):
    assert add(100).attempt.last is None
    add(40), add(80), add(None)
    assert add(1, seq=5).attempt.best is None
    attempt = add(50).attempt
    assert (attempt.number, attempt.last.number, attempt.best.number) == (6, 3, 2)
    assert (series.since(attempt.last.block), series.since(attempt.best.block)) == ("1.60× faster", "1.25× slower")
    assert attempt.last.spans == {"qkv": attempt.last.block}


@pytest.mark.parametrize(
    ("us", "baseline", "spread", "said"),
    [
        (90, 50, 0.01, "1.11× faster"),
        (90, 50, 0.2, "-10.0%, within noise"),
        (98.5, 50, 0.001, "-1.5%, within noise"),
        (90, 45, 0.01, "-10.0%, within noise"),  # the baseline gained as much
        (90, 30, 0.01, "-10.0%, within noise"),
        (100, 60, 0.01, "+0.0%, within noise"),  # only the baseline moved
    ],
)
def test_noise_and_drift_are_no_change(add, us, baseline, spread, said):
    add(100)
    assert series.since(add(us, baseline, spread).attempt.last.block) == said


def test_the_report_plots_a_series_and_names_its_best(add, tmp_path):
    for number, us in enumerate((100, None, 40, 80, 90), 1):
        result = add(us)
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "result.json").write_text(result.to_json())
    results = load([tmp_path])
    assert results[-1].attempt == result.attempt
    page = report.write(results, tmp_path).read_text()
    assert "3 (best)" in page and "2.00× slower" in page and "Comparisons" not in page
    assert (tmp_path / "attempts.png").exists()
    twins = [*results, *(replace(one, label=f"other/{one.label}") for one in results)]
    assert [len(one.attempts) for one in series.series_in(twins)] == [5, 5]
