import pytest
from rich.console import Console

from gpt2block.report.terminal import profile
from gpt2block.report.terminal.table import render
from gpt2block.results.job import Peak
from gpt2block.results.result import Machine, Result
from gpt2block.results.run import Check, Counters, Kernel, Rates, Run, SpanResult, Timeline
from gpt2block.results.stats import estimate

CHECK, RATES = Check("probe", "rms", 0.5, 3, "row 0, token 0"), Rates(320, 350, 16, 0.32)


def timed(name, us):
    time = estimate([us] * 9)
    spans = (SpanResult(("ln_1", "qkv"), name, CHECK, time, RATES), SpanResult(("attention",), "x", CHECK, time, RATES))
    return Run(name, "pass", check=CHECK, spans=spans, timing="graph", time=time, plain_call=time, rates=RATES)


@pytest.fixture
def shown(make_job):
    def show(*runs, width=140, render=render):
        job = make_job(*(run.name for run in runs), peak=Peak(989, 3350))
        console = Console(width=width, color_system=None)
        with console.capture() as capture:
            console.print(render(Result.of(job, runs, Machine("card", {}), {}), width))
        return [" ".join(line.split()) for line in capture.get().splitlines()]

    return show


def test_a_benchmark(shown):
    lines = shown(timed("fused", 50), timed("libs", 60), timed("twin", 50))
    assert "fused pass 0.50/3 50.0 0.0% 50.0 320.0 350.0 32%" in lines
    assert "layernorm+qkv (fused) 0.50/3 50.0 0.0% 320.0 350.0 32%" in lines
    assert "libs pass 0.50/3 60.0 0.0% 1.20× 60.0 320.0 350.0 32%" in lines
    assert "twin pass 0.50/3 50.0 0.0% no change 50.0 320.0 350.0 32%" in lines


def test_a_narrow_terminal_loses_whole_columns_and_says_so(shown):
    lines = shown(timed("fused", 50), timed("libs", 60), width=80)
    assert "layernorm+qkv (fused) 0.50/3 50.0 32%" in lines
    assert "A wider terminal also shows GB/s, TFLOP/s, ±." in lines


def test_a_wrong_candidate_gets_its_reason_and_no_speed_up_and_markup_stays_text(shown):
    lines = shown(Run("[bold]mine", "fail", "See [/red] here."), timed("libs", 60))
    assert "[bold]mine fail" in lines
    assert "[bold]mine: fail. See [/red] here." in lines
    assert not any("speed-up" in line for line in lines)


def test_kernels_are_listed_under_their_stage_and_their_names_stay_text(shown):
    seen = Timeline("nsys", "graph", (Kernel("fc", ("mlp",), 0, 12, 10, 1), Kernel("[b]out", ("mlp",), 2, 19, 9, 0)))
    counted = Counters("[b]fc", ("mlp",), 12.5, 71.2, 20, None, 14, 1024, "gmma", "Bound by [/it].")
    run = Run("fused", "pass", timeline=seen, counters=(counted,))
    lines = shown(run, width=80, render=lambda result, width: profile.render(result))
    assert "fused: one block of a CUDA graph's replay, 19.0 µs busy and 1.0 µs idle" in lines
    assert "mlp 19.00 1.00\nfc 0.00 12.00 10.00 1.00\n[b]out 2.00 19.00 9.00 0.00" in "\n".join(lines)
    assert "[b]fc 12.5 71% 20% 14% 1,024 gmma" in lines
    assert "[b]fc (mlp): Bound by [/it]." in lines
