"""Renders what a profiler saw, kernel by kernel."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median

from rich.console import Group, RenderableType
from rich.text import Text

from gpt2block.report.format import figure, stage_name
from gpt2block.report.terminal import side_by_side
from gpt2block.report.terminal.side_by_side import diagnosis, indented
from gpt2block.report.terminal.table import grid_of, legend_of
from gpt2block.results.result import Result
from gpt2block.results.run import Counters, Run, Tile, Timeline

MODES = {"graph": "of a CUDA graph's replay", "stream": "of plain calls", "cpu": "on the CPU"}
TIMELINE_LEGEND = {
    "own": "µs that no earlier kernel overlaps. With the gaps, these add up to the block",
    "gap": "idle µs before the kernel. Tracing stretches both, so compare variants by the first table",
}
COUNTERS_LEGEND = {
    "µs": "the kernel alone, with cold caches",
    "shares": "tensor cores, DRAM and L2 of their peak throughput, and warps of the most that an SM can hold",
    "stall": "what warps wait for most, under Nsight Compute's name",
}
LINES_LEGEND = {"lines": "the share of the sampled warps that were at a source line, and their top stall"}
TILES_LEGEND = {
    "start end": "µs from the end of the block before to the stage's first start, and to its last end",
    "wait work": "µs that the median tile waited for its operands, and then took",
}


def render(result: Result) -> Group:
    parts: list[RenderableType] = []
    legend: dict[str, str] = {}
    for run in result.runs:
        if run.timeline:
            parts += timeline(run, run.timeline)
            legend = TIMELINE_LEGEND
        if run.counters:
            parts += counters(run, run.counters)
            legend = COUNTERS_LEGEND
        if run.tiles:
            parts += tiles(run, run.tiles)
            legend = TILES_LEGEND
    if any(kernel.lines for run in result.runs for kernel in run.counters or ()):
        legend = legend | LINES_LEGEND
    return Group(*parts, *side_by_side.render(result), *legend_of(legend))


def timeline(run: Run, seen: Timeline) -> Iterator[RenderableType]:
    busy, idle = sum(kernel.own_us for kernel in seen.kernels), sum(kernel.gap_us for kernel in seen.kernels)
    summary = f": one block {MODES[seen.mode]}, {figure(busy)} µs busy and {figure(idle)} µs idle"
    yield Text.assemble("\n", (run.name, "bold"), summary)
    grid = grid_of(("", "start", "µs", "own", "gap"), left=("",))
    for stages, group in groupby(seen.kernels, key=lambda kernel: kernel.stages):
        kernels = list(group)
        own, gap = sum(kernel.own_us for kernel in kernels), sum(kernel.gap_us for kernel in kernels)
        grid.add_row(stage_name(stages), "", "", f"{own:.2f}", f"{gap:.2f}", style="bold")
        for kernel in kernels:
            times = kernel.start_us, kernel.duration_us, kernel.own_us, kernel.gap_us
            grid.add_row(indented(kernel.name), *(f"{time:.2f}" for time in times))
    yield grid


def counters(run: Run, seen: Sequence[Counters]) -> Iterator[RenderableType]:
    yield Text.assemble("\n", (run.name, "bold"), ": the counters of each kernel")
    grid = grid_of(("", "µs", "tensor", "DRAM", "L2", "occupancy", "bank conflicts", "stall"), left=("", "stall"))
    for stages, group in groupby(seen, key=lambda kernel: kernel.stages):
        grid.add_row(stage_name(stages), style="bold")
        for kernel in group:
            shares = kernel.tensor_pct, kernel.dram_pct, kernel.l2_pct, kernel.occupancy_pct
            grid.add_row(
                indented(kernel.name),
                figure(kernel.duration_us),
                *("" if share is None else f"{share:.0f}%" for share in shares),
                "" if kernel.bank_conflicts is None else f"{kernel.bank_conflicts:,}",
                Text(kernel.stall or ""),
            )
    yield grid
    for kernel in seen:
        yield from diagnosis(kernel, stage_name(kernel.stages))


def tiles(run: Run, seen: Sequence[Tile]) -> Iterator[RenderableType]:
    yield Text.assemble("\n", (run.name, "bold"), ": the tiles of one launch")
    grid = grid_of(("", "tiles", "SMs", "start", "end", "wait", "work"), left=("",))
    by_stage: dict[tuple[str, ...], list[Tile]] = {}
    for tile in sorted(seen, key=lambda tile: tile.started_us):
        by_stage.setdefault(tile.stages, []).append(tile)
    for stages, own in by_stage.items():
        wait = median(tile.started_us - tile.asked_us for tile in own)
        work = median(tile.ended_us - tile.started_us for tile in own)
        times = (f"{time:.2f}" for time in (own[0].started_us, max(tile.ended_us for tile in own), wait, work))
        grid.add_row(stage_name(stages), f"{len(own):,}", str(len({tile.sm for tile in own})), *times)
    yield grid
