import io
import json
import logging
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from gpt2block.cli import arguments, compose, schema
from gpt2block.cli.main import main
from gpt2block.core.errors import UsageError
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.job import Device
from gpt2block.results.run import Run
from gpt2block.results.stats import estimate
from gpt2block.tasks.tune import ahead, progress, ranking, saved
from gpt2block.tasks.tune.search import BATCH, FINALISTS, SCREENED, TuneRequest
from gpt2block.timing.benchmark import Benchmark
from gpt2block.verify.verifier import Verifier

SMALL = "gpu=cpu model=random width=64 seq=4"
KERNEL = """
import os, time, torch

def proj(x, weight, bias, residual, mode="slow", size=0):
    if mode == "crash":
        os.abort()
    if mode == "raise":
        raise ValueError("no such [bold]tile")
    time.sleep(0.02 if mode == "slow" else 0)
    return torch.addmm(bias, x, weight) + residual + (mode == "wrong")
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(KERNEL)


def prepared(command, *more):
    (point,) = compose.points(arguments.parse([*SMALL.split(), *command.split(), *more]))
    schema.check(point.config)
    return point.task.prepare(point.config)


def names(tuning):
    return [variant.name for variant in tuning.job.variants]


def timed(name, microseconds):
    return Run(name, "pass", timing="cpu", time=estimate([microseconds] * 11))


def test_failures_are_listed_and_the_winner_can_be_named_later(capsys):
    grid = "params.proj.mode=wrong,raise,crash,fast"
    assert main(f"task=tune {SMALL} proj=mine.py {grid} out=a".split()) == 0
    out, err = capsys.readouterr()
    for cause in ("In proj, the rms error", "mine.py:8: ValueError: no such [bold]tile", "signal 6"):
        assert cause in out
    assert "mode=fast wins" in out
    assert "Tried 4 of 4 combinations" in err
    runs = json.loads(Path("a/result.json").read_text())["runs"]
    assert [(run["params"].get("proj", {}).get("mode"), run["verdict"]) for run in runs] == [
        ("fast", "pass"),
        (None, "pass"),
        ("wrong", "fail"),
        ("raise", "error"),
        ("crash", "error"),
    ]
    overrides = re.search("Overrides: (.*)", out)[1]
    for later in ("tuned=a", re.search(r"To use them: .* (tuned=\S+)", out)[1], overrides):
        assert prepared(later).variants[0].name == runs[0]["name"]
    assert main(["task=report", "runs=a", "out=page"]) == 0
    assert "proj.mode=crash" in Path("page/report.html").read_text()


def test_a_combination_drops_out_only_behind_those_that_it_was_timed_with(serve_here, monkeypatch):
    """The device slows down with every batch, so comparing times across batches would keep the first ones."""
    tuning = prepared("task=tune proj=mine.py params.proj.size=range(30,0,-1) vs=hf")
    batches = []

    def run(self, verified):
        batches.append(list(verified))
        sizes = {name: int(name.partition("size=")[2] or 50) for name in verified}
        return {name: timed(name, size * 10 ** len(batches)) for name, size in sizes.items()}

    monkeypatch.setattr(Verifier, "verdict", lambda self, variant: Run(variant.name, "pass"))
    monkeypatch.setattr(Benchmark, "run", run)
    request = serve_here(TuneRequest(tuning.job, combinations=tuple(tuning.labels)))
    best = [f"eager proj=mine.py proj.size={size}" for size in range(1, FINALISTS + 1)]
    assert set(batches[-1]) == {*best, "eager proj=mine.py", "hf"}
    assert max(map(len, batches)) == FINALISTS + BATCH
    ranked = ranking.Ranking.of(request.runs, "eager proj=mine.py", request.combinations)
    assert [run.name for run in ranked.final] == [*best, "eager proj=mine.py"]
    assert Counter(SCREENED in run.notices for run in ranked.runs) == {True: 30 - FINALISTS, False: FINALISTS + 2}


@pytest.mark.parametrize(
    ("default", "said"),
    [
        (200, ["a wins, 2.00× faster than the default.", "Within noise of it: b."]),
        (101.5, ["a has the best time.", "Within noise of it: b; default."]),
        (50, ["The default has the best time."]),
    ],
)
def test_a_lead_within_noise_is_not_called_a_win(default, said):
    runs = {name: timed(name, time) for name, time in {"default": default, "c": 300, "b": 101, "a": 100}.items()}
    lines = ranking.conclusion(ranking.Ranking.of(runs, "default", "abc"), {name: name for name in runs})
    assert [line.plain.strip() for line in lines] == said


@pytest.mark.parametrize(("verdicts", "first"), [(("error", "fail"), "fail"), (("error", "unsupported"), "error")])
def test_without_a_winner_the_status_is_not_the_defaults(verdicts, first):
    runs = {"default": timed("default", 1), "a": Run("a", verdicts[0]), "b": Run("b", verdicts[1])}
    ranked = ranking.Ranking.of(runs, "default", "ab")
    assert (ranked.winner, ranked.runs[0].verdict) == (None, first)


def test_the_default_keeps_only_the_tunables_of_other_stages():
    tuning = prepared("task=tune params.qkv.a=1,2,1 params.qkv.b=x params.mlp.c=3 vs=eager")
    tried = [f"eager mlp.c=3 qkv.a={value} qkv.b=x" for value in (1, 2)]
    assert names(tuning) == ["eager mlp.c=3", *tried, "eager"]
    assert list(tuning.labels.values()) == ["a=1", "a=2"]


def test_a_sweep_has_one_tuning_for_each_value_of_its_other_keys():
    points = compose.points(arguments.parse(["-m", "task=tune", "seq=4,8", "params.qkv.a=1,2,3"]))
    assert [(point.swept, point.config.task.grid) for point in points] == [
        ({"seq": seq}, {("qkv", "a"): [1, 2, 3]}) for seq in "48"
    ]


@pytest.mark.parametrize(
    ("key", "file"), [("proj", "my, [odd] ${file}.py"), ("block", "b.py"), ("attention+proj", "f.py")]
)
def test_values_and_files_come_back_as_they_were_saved(key, file):
    Path(file).write_text(KERNEL)
    values = ("1,true", "1,'64'", "0.5", "'x,y'", "'null'", "off", "-3")
    tuning = prepared("task=tune", f"{key}={file}", *(f"params.{key}.a{i}={value}" for i, value in enumerate(values)))
    variant = tuning.job.variants[-1]
    assert repr(list(variant.params[key].values())) == repr([True, "64", 0.5, "x,y", "null", "off", -3])
    Path("t.yaml").write_text(saved.text_of(variant, "a\ncomment"))
    for later in (["tuned=t.yaml"], saved.overrides_of(variant)):
        assert repr(prepared("", *later).variants[0]) == repr(variant)


def test_typed_keys_take_the_place_of_saved_ones():
    Path("t.yaml").write_text("impl: hf\nproj: mine.py\nparams: {proj: {mode: fast, size: 1}}")
    job = prepared("params.proj.size=2 tuned=t.yaml impl=eager")
    assert job.variants[0].name == "eager proj=mine.py proj.mode=fast proj.size=2"


@pytest.mark.parametrize(
    ("command", "saved_text", "message"),
    [
        ("task=tune params.qkv.a=1", "", "nothing to try"),
        ("task=tune params.qkv.a=range(16) params.qkv.b=range(17)", "", "272 combinations, and the limit .* 256"),
        ("task=tune params.qkv.a=range(99999999999)", "", "limit of task=tune is 256"),
        ("task=tune params.qkv.a=1,nan", "", "has the value nan"),
        ("task=tune params.qkv.a=1,2 seq=1,2", "", "Add -m"),
        ("params.qkv.a=1,2", "", "Add -m"),
        ("tuned=missing", "", "cannot be read"),
        ("tuned=t.yaml", "[1]", "not a tuned config"),
        ("tuned=t.yaml", "[" * 5000, "not a tuned config"),
        ("tuned=t.yaml", "#" * 30_000, "larger than the limit"),
        ("tuned=t.yaml", "out: elsewhere", "has the key 'out'"),
        ("tuned=t.yaml", "params: x", "In tuned=t.yaml: params does not name a tunable"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_refused(command, saved_text, message):
    Path("t.yaml").write_text(saved_text)
    with pytest.raises(UsageError, match=message):
        prepared(command)


def test_a_terminal_gets_a_bar_with_the_step_and_still_gets_warnings():
    terminal, log = Terminal(), logging.getLogger("gpt2block.worker")
    terminal.err = Console(file=io.StringIO(), force_terminal=True, width=100, _environ={"TERM": "xterm"})
    with progress.shown(terminal, 12, lambda: 5):
        log.info("Verifying [red]")
        log.warning("Take care")
    assert re.search(r"5/12.*Verifying \[red\]", terminal.err.file.getvalue())
    assert "Take care" in terminal.err.file.getvalue()


def test_kernels_are_compiled_ahead_without_a_gpu_and_past_one_that_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("GPT2BLOCK_CACHE", str(tmp_path / "nvcc"))
    assert main(["task=new", "stage=layernorm"]) == 0
    Path("qkv.cu").write_text('#ifdef TILE\nstatic_assert(TILE == 1);\n#endif\nextern "C" int qkv() { return 0; }')
    files = "layernorm=layernorm.py qkv=qkv.cu proj=mine.py"
    tuning = prepared(f"task=tune {files} params.layernorm.num_warps=3,1,2 params.qkv.tile=0,1 params.proj.size=1,2")
    job = replace(tuning.job, device=Device("H100", 90, 0, "GPU-0"))
    assert Counter(build.key for build in ahead.builds_of(job)) == {"layernorm": 3, "qkv": 2}
    with ahead.compiling_ahead(job) as pool:
        assert pool.wait() == 0
    assert len(list(tmp_path.glob("triton/*/*.cubin"))) == 2
    assert len(list(tmp_path.glob("nvcc/qkv-*.so"))) == 1


@pytest.mark.gpu
def test_a_triton_starter_is_tuned_on_a_card():
    assert main(["task=new", "stage=proj"]) == 0
    grid = "params.proj.block_m=32,64 params.proj.block_n=32,48,64,128"
    assert main(f"task=tune model=random seq=256 impl=eager proj=proj.py {grid} out=a".split()) == 0
    runs = json.loads(Path("a/result.json").read_text())["runs"]
    assert Counter((run["verdict"], run["timing"]) for run in runs) == {("pass", "graph"): 7, ("error", None): 2}
