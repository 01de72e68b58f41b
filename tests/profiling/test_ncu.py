"""The tables that `export` builds are synthetic: ncu's layout and metric names, with made-up values."""

import csv
from dataclasses import astuple
from pathlib import Path

import pytest

from gpt2block.native.tools import ToolError
from gpt2block.profiling import ncu
from gpt2block.profiling.capture import BY_STAGE, Capture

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
            writer.writerows([[ncu.LAUNCH, RANGES, ncu.NAME, *VALUES], ["", "", "", "ns", *["%"] * (len(VALUES) - 1)]])
            for launch, (variant, stages, name) in enumerate(kernels):
                stack = (f'"<default domain>:{text}{":none" * 6}"' for text in (variant, BY_STAGE, stages))
                writer.writerow([launch, f"77  {'  '.join(stack)} ", name, *VALUES.values()])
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
    assert astuple(first)[:9] == ("norm_fc", ("layernorm", "mlp"), 12.48, 71.5, 20, None, 14.1, 1024, "gmma")
    assert first.bound.startswith("Bound by the tensor cores, at 72% of peak")
    assert (first.stalls, first.dram_bytes) == ({"gmma": 81.8, "wait": 18.2}, None)
    assert second.stages == ("mlp",)
    with pytest.raises(ToolError, match="no kernel in the NVTX range of eager"):
        ncu.counters(rows, Capture("eager", "graph", 1, 1, {}))


def test_an_empty_export_gives_a_message(export):
    with pytest.raises(ToolError, match="lists no kernels"):
        ncu.read(export())


def test_only_the_first_variants_source_is_exported_and_by_launch(export, install_tool, tmp_path):
    page = Path(__file__).with_name("exports") / "ncu-source.csv"
    answer = f"sys.stdout.buffer.write(open({str(page)!r}, 'rb').read())"
    install_tool("bin/ncu", f"{answer} if '--launch-skip=1' in sys.argv else sys.exit('==WARNING== No source.')")
    rows = ncu.read(export(("mine", "qkv", "nvjet"), ("mine", "mlp", "own"), ("libs", "mlp", "nvjet")))
    lines = ncu.source_lines(tmp_path, rows, limit=60)
    assert list(lines) == ["0", "1"]
    assert [len(kernel.lines) for kernel in ncu.counters(rows, Capture("mine", "graph", 1, 1), lines)] == [0, 3]


def test_tensor_cores_are_asked_only_of_a_main_kernel_in_a_stage_that_has_none():
    def row(stage, ns, tensor):
        return {RANGES: f'"d:mine:none" "d:{stage}:none"', ncu.NAME: "k", ncu.DURATION: ns, ncu.TENSOR: tensor}

    rows = [row("layernorm", "9000", "0"), row("attention", "90000", "0.3"), row("attention", "9000", "0")]
    rows += [row("mlp", "9000", "40"), row("mlp", "9000", "0")]
    found = ncu.counters(rows, Capture("mine", "graph", 1, 1, tensor_stages=("attention", "mlp")))
    assert [kernel.cause == "no_tensor_cores" for kernel in found] == [False, True, False, False, False]
