"""Nsight Compute: how it is launched, how its CSV export is read, and what its counters say bounds a kernel."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpt2block.native import tools
from gpt2block.native.tools import ToolError
from gpt2block.profiling.capture import Capture, label, literal, short, stages_in
from gpt2block.results.run import Counters

Row = Mapping[str, str]

REPORT, EXPORT = "counters.ncu-rep", "counters-raw.csv"
NAME, RANGES, DURATION = "Kernel Name", "Push/Pop_Range", "gpu__time_duration.sum"
TENSOR = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
DRAM = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"
L2 = "lts__throughput.avg.pct_of_peak_sustained_elapsed"
L1 = "l1tex__throughput.avg.pct_of_peak_sustained_elapsed"
SM = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
SECTIONS = (
    "SpeedOfLight",
    "ComputeWorkloadAnalysis",
    "MemoryWorkloadAnalysis",
    "LaunchStats",
    "Occupancy",
    "WarpStateStats",
    "SourceCounters",
)
OPTIONS = (
    "--profile-from-start=off",
    "--clock-control=none",
    "--cache-control=all",  # or a kernel's replays would find its weights in the L2 cache
    "--nvtx",
    "--import-source=yes",
    *(f"--section={section}" for section in SECTIONS),
    f"--metrics={','.join((DURATION, TENSOR, DRAM, L2, L1, SM, OCCUPANCY, CONFLICTS))}",
    "--force-overwrite",
)
FAULTS = {
    "ERR_NVGPUCTRPERM": (
        "ncu may not read this card's counters (ERR_NVGPUCTRPERM). Run as root, or in a container with "
        "--cap-add=SYS_ADMIN, or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0. "
        "profile=nsys needs no permission."
    ),
    "driver resource was unavailable": (
        "Another program holds this card's counters. Stop it (for DCGM: dcgmi profile --pause), or use profile=nsys."
    ),
}
BUSY_PCT = 60  # below this, Nsight Compute's own rule also blames latency
SAME_PCT = 1  # the SMs' figure is that of their busiest unit, which may be the tensor cores
WAITS = {
    "long_scoreboard": "global memory or an asynchronous copy's barrier",
    "short_scoreboard": "shared memory or a special function",
    "barrier": "each other at a barrier",
    "membar": "a memory fence",
    "gmma": "wgmma",
    "math_pipe_throttle": "a busy arithmetic pipe",
    "mio_throttle": "the queue to shared memory",
    "lg_throttle": "the queue to global memory",
    "wait": "the results of earlier instructions",
    "no_instruction": "instructions to be fetched",
    "imc_miss": "constants to be fetched",
    "not_selected": "their turn to issue",
    "sleeping": "a sleep to end",
    "drain": "their last stores",
}


def prefix(folder: Path) -> list[str | Path]:
    return [tools.find("ncu"), *OPTIONS, f"--export={literal(folder / REPORT)}"]


def export(folder: Path, ended: tools.Exit, limit: float) -> Path:
    report, table = folder / REPORT, folder / EXPORT
    for symptom, advice in FAULTS.items():
        if symptom in ended.output:
            raise ToolError(advice)
    if not report.exists():
        raise ToolError(f"ncu left no report. Try a newer Nsight Compute, or profile=nsys. {ended.remarks}")
    options = "--csv", "--page=raw", "--print-units=base"
    exported = tools.run("ncu", "--import", report.absolute(), *options, limit=limit)
    if exported.status:
        raise ToolError(f"ncu could not export {report}. Open it in the Nsight Compute GUI. {exported}")
    table.write_text(exported.output, encoding="utf-8")
    return table


def read(table: Path) -> list[Row]:
    """A row per kernel. ncu's own remarks and its row of units are left out."""
    lines = [line for line in table.read_text(encoding="utf-8").splitlines() if line.startswith('"')]
    if rows := [row for row in csv.DictReader(lines, restval="") if row.get(NAME)]:
        return list(rows)
    raise ToolError(f"{table.name} lists no kernels. Open {REPORT} in the Nsight Compute GUI.")


def counters(rows: Sequence[Row], capture: Capture) -> tuple[Counters, ...]:
    if own := [row for row in rows if label(capture.name) in ranges_of(row)]:
        return tuple(describe(row, capture) for row in own)
    raise ToolError(f"ncu has no kernel in the NVTX range of {capture.name}. If NVTX_DISABLE is set, unset it.")


def ranges_of(row: Row) -> list[str]:
    """The fields of every range around a kernel, the outermost first. The names are among them."""
    return [field for column, cell in row.items() if column and RANGES in column for field in re.split('[:"]', cell)]


def describe(row: Row, capture: Capture) -> Counters:
    name = short(row[NAME])
    tensor, dram, l2, l1, sm = (number(row, metric) for metric in (TENSOR, DRAM, L2, L1, SM))
    if (nanoseconds := number(row, DURATION)) is None:
        raise ToolError(f"ncu could not measure {name} of {capture.name}. Open {REPORT} in the Nsight Compute GUI.")
    stalls = {found[1]: number(row, column) or 0 for column in row if (found := STALL.fullmatch(column or ""))}
    stalls.pop("selected", None)  # a warp that issues is not stalled
    stall = max(stalls, key=stalls.__getitem__) if any(stalls.values()) else None
    conflicts = number(row, CONFLICTS)
    return Counters(
        name,
        capture.kernel_stages.get(name) or stages_in(ranges_of(row)),
        duration_us=nanoseconds / 1e3,
        tensor_pct=tensor,
        dram_pct=dram,
        l2_pct=l2,
        occupancy_pct=number(row, OCCUPANCY),
        bank_conflicts=None if conflicts is None else round(conflicts),
        stall=stall,
        bound=bottleneck(tensor=tensor, dram=dram, l2=l2, l1=l1, sm=sm, stall=stall),
    )


def number(row: Row, metric: str) -> float | None:
    """None for a metric that this card lacks."""
    try:
        value = float(row[metric].replace(",", ""))
    except (KeyError, ValueError):
        return None
    return value if math.isfinite(value) else None


def bottleneck(
    *, tensor: float | None, dram: float | None, l2: float | None, l1: float | None, sm: float | None, stall: str | None
) -> str:
    """Each figure is a unit's throughput as a percentage of its peak, or None if it was not measured."""
    units = {
        "the tensor cores": tensor,
        "DRAM bandwidth": dram,
        "L2 bandwidth": l2,
        "L1 and shared memory": l1,
        "the SMs' other pipes": sm if sm is not None and sm > max(tensor or 0, l1 or 0) + SAME_PCT else None,
    }
    shares = {unit: share for unit, share in units.items() if share is not None}
    if not shares:
        return "No throughput was measured."
    busiest = max(shares, key=shares.__getitem__)
    if shares[busiest] >= BUSY_PCT:
        return f"Bound by {busiest}, at {shares[busiest]:.0f}% of peak."
    waits = f", and warps mostly wait for {WAITS.get(stall, stall)}" if stall else ""
    return f"Bound by latency: nothing is busier than {busiest} at {shares[busiest]:.0f}%{waits}."
