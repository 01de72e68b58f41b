"""The diagnosis and the hottest lines, on kernels whose faults are known.

`exports/ncu-samples.csv` and `exports/ncu-source.csv` are exports of the reports that NVIDIA ships with Nsight Compute
2025.3, in `extras/samples`. `exports/rungs.csv` has the ladder's counters from an H100, as release 0.1.0 stored them.
Two of its columns were not measured: `ctas` follows from each rung's tile, and `ideal_sectors` is what the next rung
touched with the same loads.
"""

import csv
from pathlib import Path

import pytest

from gpt2block.profiling import hot_lines, ncu
from gpt2block.profiling.causes import Evidence, diagnose
from gpt2block.results.run import SourceLine

EXPORTS = Path(__file__).with_name("exports")
SMS, MHZ = 132, 1980  # the highest clock, at which bank conflicts weigh least


def test_nvidias_samples_get_the_faults_that_they_were_written_to_show():
    causes = [diagnose(ncu.evidence_of(row, False)) for row in ncu.read(EXPORTS / "ncu-samples.csv")]
    assert [cause.sentence.partition(":")[0] for cause in causes] == [
        "Double precision",
        "Bound by instruction throughput, at 78% of peak",  # it reads bytes with a stride, but does not wait for them
        "Bank conflicts",
        "Bound by DRAM bandwidth, at 89% of peak",  # the same with padding
        "Bound by DRAM bandwidth, at 91% of peak",
        "Uncoalesced global accesses",  # the same on double3
    ]


def stored_rungs():
    with (EXPORTS / "rungs.csv").open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("rung", stored_rungs(), ids=lambda rung: f"{rung['rung']}-{rung['stage']}")
def test_a_rung_gets_its_known_fault(rung):
    measured = {name: float(cell) for name, cell in rung.items() if name in Evidence.__annotations__ and cell}
    kernel = Evidence(
        **measured | {"ctas": int(rung["ctas"])},
        sms=SMS,
        cycles=measured["duration_us"] * MHZ,
        stalls={rung["stall"]: 100},
        suits_tensor_cores=rung["ladder"] == "attention" and measured["tensor"] < 2,
    )
    assert diagnose(kernel).sentence.startswith(rung["expected"])


@pytest.mark.parametrize(
    ("counters", "words"),
    [
        ({"duration_us": 3, "ctas": 1}, "Too short"),
        ({"local_bytes": 4e7, "l2_bytes": 5e7, "registers": 255}, "Spills: 40.0 MB go through local memory at 255"),
        ({"ctas": 1188, "waves": 1.125}, "A tail wave: 1,188 CTAs on 132 SMs fill 56% of 2 waves"),
        ({"occupancy": 12, "waves": 0.2}, "room for more"),
        ({"occupancy": 12, "waves": 4, "ctas_per_sm": {"threads": 16, "registers": 2}}, "limited by registers"),
        ({"ctas": 8, "tensor": 1, "suits_tensor_cores": True}, "Too few CTAs"),
        ({"ctas": 96, "dram": 90}, "DRAM bandwidth"),
        (
            {"sectors": 200, "ideal_sectors": 100, "l2_bytes": 5e7, "stalls": {"long_scoreboard": 70}},
            "Waiting for loads",
        ),
        ({"cycles": 1e3, "bank_conflicts": 1e5, "wavefronts": 1e6, "ideal_wavefronts": 1e6}, "No unit is busy"),
        ({"stalls": {"new_reason": 40}}, "new_reason is 40%"),
    ],
)
def test_made_up_counters(counters, words):
    assert words in diagnose(Evidence(**{"duration_us": 50, "ctas": SMS, "sms": SMS} | counters)).sentence


def source_page():
    return (EXPORTS / "ncu-source.csv").read_bytes().decode()


def test_the_hottest_lines_of_a_real_export():
    first, *rest = hot_lines.hottest(source_page())
    assert first == SourceLine("uncoalescedGlobalAccesses.cu", 56, "a.x += k;", 31.4, "long_scoreboard")
    assert [(line.line, line.stall) for line in rest] == [(61, "drain"), (59, "lg_throttle")]


def test_quotes_in_a_line_which_ncu_does_not_escape():
    text = 'asm("ld %0, [%1];" : "=r"(x) : "l"(p), "a","b");'
    first, *_ = hot_lines.hottest(source_page().replace("a.x += k;", text))
    assert (first.text, first.samples_pct) == (text, 31.4)


@pytest.mark.parametrize("page", ["", "==ERROR== No source.", '"Address","Source","# Samples"\n"0x10","MOV","7"'])
def test_a_kernel_without_line_information_has_no_lines(page):
    assert hot_lines.hottest(page) == ()
