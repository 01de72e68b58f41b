"""Nsight Compute: how it is launched, and how its CSV export is read."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

from gpt2block.native import tools
from gpt2block.native.tools import ToolError
from gpt2block.profiling import hot_lines
from gpt2block.profiling.capture import BY_STAGE, Capture, label, literal, short, stages_in
from gpt2block.profiling.causes import IDLE_TENSOR_PCT, SECTOR_BYTES, Evidence, diagnose
from gpt2block.results.run import Counters, SourceLine

Row = Mapping[str, str]
Lines = Mapping[str, tuple[SourceLine, ...]]  # by launch

REPORT, EXPORT = "counters.ncu-rep", "counters-raw.csv"
LAUNCH, NAME, RANGES, DURATION = "ID", "Kernel Name", "Push/Pop_Range", "gpu__time_duration.sum"
TENSOR = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
DRAM = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"
L2 = "lts__throughput.avg.pct_of_peak_sustained_elapsed"
L1 = "l1tex__throughput.avg.pct_of_peak_sustained_elapsed"
SM = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
DRAM_BYTES, L2_BYTES = "dram__bytes.sum", "lts__t_bytes.sum"
# The sections bring the rest. One that a card lacks is left out there, where in --metrics it would fail the profile.
SECTORS, WAVEFRONTS = "memory_l2_theoretical_sectors_global", "memory_l1_wavefronts_shared"
LOCAL_SECTORS = "memory_l2_theoretical_sectors_local"
CTAS, REGISTERS, INSTRUCTIONS = "launch__grid_size", "launch__registers_per_thread", "inst_executed"
CTAS_PER_SM = {
    "threads": "launch__occupancy_limit_warps",
    "CTAs": "launch__occupancy_limit_blocks",
    "registers": "launch__occupancy_limit_registers",
    "shared memory": "launch__occupancy_limit_shared_mem",
}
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
    f"--metrics={','.join((DURATION, TENSOR, DRAM, L2, L1, SM, OCCUPANCY, CONFLICTS, DRAM_BYTES, L2_BYTES))}",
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
MAIN_SHARE = 0.25  # of a stage's time. A kernel that takes less is not taken for its GEMM
MOST_SOURCES = 12  # kernels whose source is exported, each by a process of its own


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


def source_lines(folder: Path, rows: Sequence[Row], limit: float) -> Lines:
    """Of the longest kernels of the first variant, which is the one being worked on."""
    own = [row for row in rows if variant_of(row) == variant_of(rows[0])]
    launches = [row[LAUNCH] for row in sorted(own, key=nanoseconds, reverse=True)[:MOST_SOURCES]]
    with ThreadPoolExecutor() as pool:
        pages = pool.map(lambda launch: hot_lines.export(folder / REPORT, int(launch), limit), launches)
        return dict(zip(launches, map(hot_lines.hottest, pages), strict=True))


def counters(rows: Sequence[Row], capture: Capture, lines: Lines | None = None) -> tuple[Counters, ...]:
    own = [row for row in rows if label(capture.name) in ranges_of(row)]
    if not own:
        raise ToolError(f"ncu has no kernel in the NVTX range of {capture.name}. If NVTX_DISABLE is set, unset it.")
    return tuple(
        describe(row, capture, suits_tensor_cores(row, own, capture), (lines or {}).get(row.get(LAUNCH, ""), ()))
        for row in own
    )


def ranges_of(row: Row) -> list[str]:
    """The fields of every range around a kernel, the outermost first. The names are among them."""
    return [field for column, cell in row.items() if column and RANGES in column for field in re.split('[:"]', cell)]


def variant_of(row: Row) -> list[str]:
    """The fields of the ranges outside the call, the variant's name among them."""
    return list(takewhile(lambda field: field != BY_STAGE, ranges_of(row)))


def stages_of(row: Row, capture: Capture) -> tuple[str, ...]:
    return capture.kernel_stages.get(short(row[NAME])) or stages_in(ranges_of(row))


def nanoseconds(row: Row) -> float:
    return number(row, DURATION) or 0


def suits_tensor_cores(row: Row, rows: Sequence[Row], capture: Capture) -> bool:
    """Whether it is a main kernel of a stage that could use them, and in which no kernel does."""
    stages = set(stages_of(row, capture))
    stage = [other for other in rows if stages & set(stages_of(other, capture))]
    return (
        not stages.isdisjoint(capture.tensor_stages)
        and nanoseconds(row) >= MAIN_SHARE * sum(map(nanoseconds, stage))
        and all((number(other, TENSOR) or 0) < IDLE_TENSOR_PCT for other in stage)
    )


def describe(
    row: Row, capture: Capture, suits_tensor_cores: bool = False, lines: tuple[SourceLine, ...] = ()
) -> Counters:
    name = short(row[NAME])
    if number(row, DURATION) is None:
        raise ToolError(f"ncu could not measure {name} of {capture.name}. Open {REPORT} in the Nsight Compute GUI.")

    def whole(metric: str, times: int = 1) -> int | None:
        return None if (value := number(row, metric)) is None else round(value * times)

    evidence = evidence_of(row, suits_tensor_cores)
    cause = diagnose(evidence)
    return Counters(
        name,
        stages_of(row, capture),
        duration_us=evidence.duration_us,
        tensor_pct=number(row, TENSOR),
        dram_pct=number(row, DRAM),
        l2_pct=number(row, L2),
        occupancy_pct=number(row, OCCUPANCY),
        bank_conflicts=whole(CONFLICTS),
        stall=next(iter(evidence.stalls), None),
        bound=cause.sentence,
        cause=cause.name,
        dram_bytes=whole(DRAM_BYTES),
        l2_bytes=whole(L2_BYTES),
        local_bytes=whole(LOCAL_SECTORS, SECTOR_BYTES),
        instructions=whole(INSTRUCTIONS),
        registers=whole(REGISTERS),
        ctas=whole(CTAS),
        stalls=dict(evidence.stalls),
        lines=lines,
    )


def evidence_of(row: Row, suits_tensor_cores: bool) -> Evidence:
    def value(metric: str) -> float:
        return number(row, metric) or 0

    return Evidence(
        duration_us=value(DURATION) / 1e3,
        cycles=value("gpc__cycles_elapsed.max"),
        tensor=number(row, TENSOR),
        fp32=value("sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed"),
        fp64=value("sm__pipe_fp64_cycles_active.avg.pct_of_peak_sustained_elapsed"),
        sm=value(SM),
        l1=value(L1),
        l2=value(L2),
        dram=value(DRAM),
        l2_bytes=value(L2_BYTES),
        local_bytes=value(LOCAL_SECTORS) * SECTOR_BYTES,
        sectors=value(SECTORS),
        ideal_sectors=value(f"{SECTORS}_ideal"),
        wavefronts=value(WAVEFRONTS),
        ideal_wavefronts=value(f"{WAVEFRONTS}_ideal"),
        bank_conflicts=value(CONFLICTS),
        ctas=round(value(CTAS)),
        sms=round(value("device__attribute_multiprocessor_count")),
        waves=value("launch__waves_per_multiprocessor"),
        registers=round(value(REGISTERS)),
        occupancy=value(OCCUPANCY),
        ctas_per_sm={resource: value(metric) for resource, metric in CTAS_PER_SM.items() if value(metric)},
        stalls=stalls_of(row),
        suits_tensor_cores=suits_tensor_cores,
    )


def stalls_of(row: Row) -> dict[str, float]:
    """Percentages of all the stalls, the largest first."""
    warps = {found[1]: number(row, column) or 0 for column in row if (found := STALL.fullmatch(column or ""))}
    warps.pop("selected", None)  # a warp that issues is not stalled
    ranked = sorted(warps, key=warps.__getitem__, reverse=True)
    shares = {name: round(100 * warps[name] / sum(warps.values()), 1) for name in ranked if warps[name]}
    return {name: share for name, share in shares.items() if share}


def number(row: Row, metric: str) -> float | None:
    """None for a metric that this card lacks."""
    try:
        value = float(row[metric].replace(",", ""))
    except (KeyError, ValueError):
        return None
    return value if math.isfinite(value) else None
