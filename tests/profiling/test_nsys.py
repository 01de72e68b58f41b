"""The databases that `export` builds are synthetic: nsys's tables and columns, with made-up times."""

import contextlib
import sqlite3

import pytest

from gpt2block.core.family import STAGES
from gpt2block.native.tools import ToolError
from gpt2block.profiling import nsys
from gpt2block.profiling.capture import BY_STAGE, STEADY, Capture, short, timeline

SCHEMA = """
CREATE TABLE StringIds (id, value);
CREATE TABLE NVTX_EVENTS (start, end, text, textId);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, correlationId);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, correlationId, demangledName);
"""
QKV, ATTENTION, FC, OUT = (f"void gpt2::gemm<Tile<{rows}>>(Args)" for rows in (64, 128, 192, 256))
CALL = [("layernorm+qkv", QKV), ("attention+proj", ATTENTION), ("layernorm+mlp", FC), ("layernorm+mlp", OUT)]
BLOCK = [(QKV, 0, 10), (ATTENTION, 2, 18), (FC, 19, 30), (OUT, 20, 43)]  # µs, and the next block starts at 40
CAPTURE = Capture("fused", "graph", batches=2, calls=3)


@pytest.fixture
def export(tmp_path):
    def build(block=BLOCK, then=""):
        ranges = [(0, 10_000, "fused"), (100, 200, BY_STAGE), (1000, 9000, STEADY)]
        launches, kernels = [], []
        for index, (stages, name) in enumerate(CALL):  # each runs long after its range has closed
            ranges.append((110 + 10 * index, 115 + 10 * index, stages))
            launches.append((112 + 10 * index, index))
            kernels.append((160 + 5 * index, 164 + 5 * index, index, name))
        for batch in range(CAPTURE.batches):
            launches.append((1001 + batch, 100 + batch))
            for origin in range(2000 + 500 * batch, 2000 + 500 * batch + 40 * CAPTURE.calls, 40):
                kernels += [(origin + start, origin + end, 100 + batch, name) for name, start, end in block]
        ids = {text: number for number, text in enumerate({row[-1] for row in (*ranges, *kernels)})}
        tables = {
            "StringIds": [(number, text) for text, number in ids.items()],
            nsys.RANGES: [(0, None, "a domain", None), *((a * 1000, b * 1000, None, ids[t]) for a, b, t in ranges)],
            nsys.LAUNCHES: [(start * 1000, number) for start, number in launches],
            nsys.KERNELS: [(a * 1000, b * 1000, number, ids[name]) for a, b, number, name in reversed(kernels)],
        }
        with contextlib.closing(sqlite3.connect(file := tmp_path / "a?b #1.sqlite")) as database:
            database.executescript(SCHEMA)
            for table, rows in tables.items():
                database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)
            database.executescript(then)
        return file

    return build


def test_a_replayed_kernel_gets_its_stage_and_an_overlap_counts_once(export):
    kernels = timeline(nsys.read(export()), CAPTURE).kernels
    assert ["+".join(kernel.stages) for kernel in kernels] == [stages for stages, _ in CALL]
    times = [(kernel.start_us, kernel.duration_us, kernel.own_us, kernel.gap_us) for kernel in kernels]
    assert times == [(0, 10, 7, 0), (2, 16, 8, 0), (19, 11, 11, 1), (20, 23, 13, 0)]
    assert sum(kernel.own_us + kernel.gap_us for kernel in kernels) == 40


def test_a_kernel_that_only_the_replay_has_is_placed_by_its_name_or_its_neighbours(export):
    block = [("moments(int)", 0, 1), (QKV, 1, 10), (ATTENTION, 10, 18), ("other", 18, 19), *BLOCK[2:]]
    capture = Capture("fused", "graph", CAPTURE.batches, CAPTURE.calls, {"moments": ("layernorm",)})
    stages = ["+".join(kernel.stages) for kernel in timeline(nsys.read(export(block)), capture).kernels]
    assert stages[:4] == ["layernorm", "layernorm+qkv", "attention+proj", "attention+proj+layernorm+mlp"]


def test_a_megakernel_covers_every_stage(export):
    (kernel,) = timeline(nsys.read(export([("whole_block", 0, 39)])), CAPTURE).kernels
    assert kernel.stages == STAGES


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (f"DROP TABLE {nsys.RANGES}", "no NVTX ranges"),
        (f"DROP TABLE {nsys.KERNELS}", "no kernels"),
        ("DROP TABLE StringIds", "cannot be read"),
        (f"DELETE FROM {nsys.KERNELS} WHERE rowid = 1", "23 kernels for 6 calls"),
        (f"DELETE FROM {nsys.RANGES} WHERE start = 1000000", "no range 'steady state' for fused"),
    ],
)
def test_an_incomplete_export_gives_a_message(export, damage, message):
    with pytest.raises(ToolError, match=message):
        timeline(nsys.read(export(then=damage)), CAPTURE)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("void gpt2::kernels::norm_qkv<gpt2::Tile<(int)128, (bool)1>>(T1, gpt2::Upcoming)", "norm_qkv"),
        ("void at::native::(anonymous namespace)::layer_norm_kernel<float>(int, float const*)", "layer_norm_kernel"),
        ("void at::<unnamed>::copy<void (*)(int)>(T1)", "copy"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)",
            "elementwise add",
        ),
        ("void cutlass::Kernel2<cutlass_80_tensorop_gemm>(T1::Params)", "cutlass_80_tensorop_gemm"),
        ("nvjet_tst_128x160_64x5_2x1_v_bz_bias_NNT", "nvjet_tst_128x160_64x5_2x1_v_bz_bias_NNT"),
        ("Memset (Device)", "Memset"),
    ],
)
def test_short_names(name, expected):
    assert short(name) == expected
