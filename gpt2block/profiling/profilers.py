"""The values of `profile=`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2block.native.tools import Exit
from gpt2block.profiling import ncu, nsys, perfetto
from gpt2block.profiling.capture import Capture, middle_block, timeline

Findings = Callable[[Capture], dict[str, Any]]  # the fields that a variant's `Run` gains


@dataclass(frozen=True)
class Profiler:
    summary: str
    read: Callable[[Path, Exit, float], Findings]  # from its folder, how it ended, and a time limit
    report: str | None = None  # the file for its own viewer
    prefix: Callable[[Path], Sequence[str | Path]] | None = None  # of a tool that needs a GPU, and has the key's name


def read_nsys(folder: Path, ended: Exit, limit: float) -> Findings:
    trace = nsys.read(nsys.export(folder, ended, limit))
    return lambda capture: {"timeline": timeline(trace, capture)}


def read_ncu(folder: Path, ended: Exit, limit: float) -> Findings:
    rows = ncu.read(ncu.export(folder, ended, limit))
    lines = ncu.source_lines(folder, rows, limit)
    return lambda capture: {"counters": ncu.counters(rows, capture, lines)}


def read_torch(folder: Path, ended: Exit, limit: float) -> Findings:
    trace = perfetto.read(folder / perfetto.REPORT)
    return lambda capture: {"timeline": timeline(trace, capture)}


def read_tiles(folder: Path, ended: Exit, limit: float) -> Findings:
    return lambda capture: {"tiles": middle_block(capture.tiles, capture.calls) if capture.tiles else None}


PROFILERS = {
    "nsys": Profiler("a timeline of kernels, from Nsight Systems", read_nsys, nsys.REPORT, nsys.prefix),
    "ncu": Profiler(
        "what holds each kernel back, beside the baselines, from Nsight Compute", read_ncu, ncu.REPORT, ncu.prefix
    ),
    "torch": Profiler("a timeline and a trace for Perfetto; works on a CPU too", read_torch, perfetto.REPORT),
    "tiles": Profiler("which SM ran which tile of fused's megakernel, and when", read_tiles),
}
