"""Synthetic results: round numbers on a card that does not exist."""

import json
from types import SimpleNamespace

import pytest

from gpt2block.core.family import STAGES

SPANS = {("ln_1", "qkv"): 0.2, ("attention",): 0.2, ("proj",): 0.1, ("ln_2", "mlp"): 0.5}  # shares of the block


def measured(us, spread):
    return {
        "time": {"median_us": us, "interval_us": [us - spread, us + spread], "samples_us": [us]},
        "rates": {"tflops": 1000 / us, "gb_per_s": 2000 / us, "roofline_us": 1, "roofline_share": 1 / us},
    }


def run(name, us, spread=0.5, **changes):
    check = {"trial": "probe", "measure": "rms", "error": 1, "allowance": 3, "where": "row 0, token 0"}
    spans = [
        {"steps": steps, "ran_by": name, "check": check, **measured(us * share, spread * share)}
        for steps, share in SPANS.items()
    ]
    return {
        "name": name,
        "impl": name.split()[0],
        "verdict": "pass",
        "stages": dict.fromkeys(STAGES, name),
        "check": check,
        "spans": spans,
        "timing": "graph",
        "plain_call": measured(us + 100, spread)["time"],
        **measured(us, spread),
        **changes,
    }


def timeline(*kernels):
    """From each kernel's name, stages, start and end."""
    entries, busy = [], 0
    for name, stages, start, end in kernels:
        own, gap = max(end - max(start, busy), 0), max(start - busy, 0)
        times = {"start_us": start, "duration_us": end - start, "own_us": own, "gap_us": gap}
        entries.append({"name": name, "stages": stages.split(), **times})
        busy = max(busy, end)
    return {"source": "nsys", "mode": "graph", "kernels": entries}


def diagnosis(**changes):
    worst = {"trial": "probe", "shape": [1, 64, 128], "worst": [0, 63, 5], "got": None, "expected": 0.25}
    return {**worst, "patterns": ["Only <tokens> 32 to 63."], "cell": [32, 32], "picture": ["....", "N+##"], **changes}


@pytest.fixture
def synthetic():
    return SimpleNamespace(run=run, timeline=timeline, diagnosis=diagnosis)


@pytest.fixture
def save(tmp_path):
    """Writes a result.json of these runs into a folder, and gives the folder."""

    def write(name, *runs, card="Synthetic card", case=(), width=128, **changes):
        document = {
            "format": 1,
            "runs": runs,
            "case": {"batch": 1, "seq": 64, "causal": True, "dtype": "bf16", "matmul": "bf16", **dict(case)},
            "model": {"name": "random", "layer": None, "n_embd": width, "n_head": width // 64},
            "device": {"name": card, "arch": 90, "peak": {"tflops": 1000, "gb_per_s": 4000}},
            **changes,
        }
        folder = tmp_path / name
        folder.mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(document))
        return folder

    return write
