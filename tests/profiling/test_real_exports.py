"""The readers on trimmed exports from an H100."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from gpt2block.impls.fused import KERNEL_STAGES
from gpt2block.profiling import ncu, nsys
from gpt2block.profiling.capture import Capture, timeline

EXPORTS = Path(__file__).with_name("exports")
FUSED = Capture("fused", "graph", batches=1, calls=12, kernel_stages=KERNEL_STAGES)
LIBS = Capture("libs", "graph", batches=1, calls=12)
# Medians in µs that `nsys stats --report cuda_gpu_kern_sum` printed for the whole file.
NSYS_STATS = {"norm_qkv": 21.248, "attention": 16.576, "proj": 7.424, "norm_fc": 14.496, "mlp_out": 22.304}


@pytest.fixture
def trace(tmp_path):
    with contextlib.closing(sqlite3.connect(file := tmp_path / nsys.EXPORT)) as database:
        database.executescript((EXPORTS / "nsys.sql").read_text())
    return nsys.read(file)


def test_chained_kernels_agree_with_nsys_stats_and_overlap_once(trace):
    kernels = timeline(trace, FUSED).kernels
    assert {kernel.name: kernel.duration_us for kernel in kernels} == pytest.approx(NSYS_STATS, rel=0.05)
    assert [kernel.stages for kernel in kernels] == [KERNEL_STAGES[name] for name in NSYS_STATS]
    assert sum(kernel.own_us + kernel.gap_us for kernel in kernels) == pytest.approx(44.2, rel=0.01)


def test_library_kernels_and_a_fill_get_the_stages_of_their_range(trace):
    kernels = timeline(trace, LIBS).kernels
    first, second = ("layernorm", "qkv", "attention", "proj"), ("layernorm", "mlp")
    assert [kernel.stages for kernel in kernels] == [first] * 5 + [second] * 3
    assert [kernels[0].name, kernels[2].name] == ["norm_and_bias", "memset"]
    assert all(kernel.gap_us > 0 and kernel.own_us == kernel.duration_us for kernel in kernels)


def test_counters():
    qkv, attention, proj = ncu.counters(ncu.read(EXPORTS / "ncu.csv"), FUSED)
    assert (qkv.name, qkv.stages, attention.stages) == ("norm_qkv", ("layernorm", "qkv"), ("attention",))
    assert (proj.duration_us, proj.tensor_pct, proj.dram_pct, proj.l2_pct) == (8.032, 15.17, 16.22, 34.51)
    assert (proj.occupancy_pct, proj.bank_conflicts, proj.stall) == (9.2, 1, "long_scoreboard")
    assert proj.bound.startswith("Waiting for loads: long_scoreboard is 51% of the stalls")


def test_the_reports_table_does_not_replace_the_export():
    assert ncu.EXPORT != "counters.csv"
