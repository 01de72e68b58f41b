"""The tables that `export` builds are synthetic: ncu's layout and metric names, with made-up values."""

import csv

import pytest

from gpt2block.native.tools import ToolError
from gpt2block.profiling import ncu
from gpt2block.profiling.capture import BY_STAGE, Capture
from gpt2block.profiling.ncu import bottleneck
from gpt2block.results.run import Counters

RANGES = "thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg"
STALLS = {
    f"smsp__average_warps_issue_stalled_{name}_per_issue_active.ratio": value
    for name, value in {"selected": "1.00", "gmma": "0.90", "wait": "0.20"}.items()
}
VALUES = {
    ncu.DURATION: "12,480",
    ncu.TENSOR: "71.5",
    ncu.DRAM: "20",
    ncu.L2: "n/a",
    ncu.SM: "71.5",
    ncu.OCCUPANCY: "14.1",
    ncu.CONFLICTS: "1,024",
    **STALLS,
}


@pytest.fixture
def export(tmp_path):
    def build(*kernels):
        with (file := tmp_path / ncu.EXPORT).open("w", newline="") as stream:
            stream.write("==WARNING== A remark.\n")
            writer = csv.writer(stream, quoting=csv.QUOTE_ALL)
            writer.writerows([[RANGES, ncu.NAME, *VALUES], ["", "", "ns", *["%"] * (len(VALUES) - 1)]])
            for variant, stages, name in kernels:
                stack = (f'"<default domain>:{text}{":none" * 6}"' for text in (variant, BY_STAGE, stages))
                writer.writerow([f"77  {'  '.join(stack)} ", name, *VALUES.values()])
        return file

    return build


def test_each_variant_gets_its_own_kernels(export):
    rows = ncu.read(
        export(
            ("fused", "layernorm+mlp", "void kernels::norm_fc<(int)1>(T1)"),
            ("fused", "layernorm+mlp", "void kernels::mlp_out<(int)1>(T1)"),
            ("fused mlp=eager", "mlp", "nvjet"),
        )
    )
    first, second = ncu.counters(rows, Capture("fused", "graph", 1, 1, {"mlp_out": ("mlp",)}))
    sentence = "Bound by the tensor cores, at 72% of peak."
    assert first == Counters("norm_fc", ("layernorm", "mlp"), 12.48, 71.5, 20, None, 14.1, 1024, "gmma", sentence)
    assert second.stages == ("mlp",)
    with pytest.raises(ToolError, match="no kernel in the NVTX range of eager"):
        ncu.counters(rows, Capture("eager", "graph", 1, 1, {}))


def test_an_empty_export_gives_a_message(export):
    with pytest.raises(ToolError, match="lists no kernels"):
        ncu.read(export())


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        ({"dram": 85, "l2": 40}, "DRAM bandwidth, at 85%"),
        ({"dram": 62, "l1": 90, "sm": 90}, "L1 and shared memory, at 90%"),
        ({"tensor": 10, "sm": 80}, "other pipes, at 80%"),
        (
            {"tensor": 30, "l2": 45},
            "latency: nothing is busier than L2 bandwidth at 45%, and warps mostly wait for each",
        ),
        ({}, "No throughput"),
    ],
)
def test_what_bounds_a_kernel(shares, words):
    assert words in bottleneck(**dict.fromkeys(("tensor", "dram", "l2", "l1", "sm")) | shares, stall="barrier")
