"""The values of `profile=`. Importing this does not import PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpt2block.native.tools import Exit
from gpt2block.profiling import ncu, nsys, perfetto, tiles
from gpt2block.profiling.capture import Capture
from gpt2block.profiling.timeline import timeline
from gpt2block.results.run import Run

AddTo = Callable[[Run, Capture], Run]


@dataclass(frozen=True)
class Profiler:
    summary: str
    read: Callable[[Path, Exit, float], AddTo]  # from its folder, how it ended, and a time limit
    report: str | None = None  # the file for its own viewer
    prefix: Callable[[Path], Sequence[str | Path]] | None = None  # of a tool that needs a GPU, and has the key's name


def read_nsys(folder: Path, ended: Exit, limit: float) -> AddTo:
    trace = nsys.read(nsys.export(folder, ended, limit))
    return lambda run, capture: replace(run, timeline=timeline(trace, capture))


def read_ncu(folder: Path, ended: Exit, limit: float) -> AddTo:
    rows = ncu.read(ncu.export(folder, ended, limit))
    return lambda run, capture: replace(run, counters=ncu.counters(rows, capture))


def read_torch(folder: Path, ended: Exit, limit: float) -> AddTo:
    trace = perfetto.read(folder / perfetto.REPORT)
    return lambda run, capture: replace(run, timeline=timeline(trace, capture))


def read_tiles(folder: Path, ended: Exit, limit: float) -> AddTo:
    return lambda run, capture: (
        replace(run, tiles=tiles.middle_block(capture.tiles, capture.calls)) if capture.tiles else run
    )


PROFILERS = {
    "nsys": Profiler("a timeline of kernels, from Nsight Systems", read_nsys, nsys.REPORT, nsys.prefix),
    "ncu": Profiler("what bounds each kernel, from Nsight Compute", read_ncu, ncu.REPORT, ncu.prefix),
    "torch": Profiler("a timeline and a trace for Perfetto; works on a CPU too", read_torch, perfetto.REPORT),
    "tiles": Profiler("which SM ran which tile of fused's megakernel, and when", read_tiles),
}
