"""What a profiled worker ran, and how a trace of that becomes one typical block with a stage for every kernel.

Each variant has a range under its own name. Inside it come one call with its stages in ranges, and then, for a
timeline, the calls that the timing used. A graph's replay has no ranges, so its kernels are matched with that one call.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path

from gpt2block.core.family import STAGES
from gpt2block.core.spec import TileRun
from gpt2block.native.tools import ToolError
from gpt2block.results.run import Kernel, Method, Tile, Timeline, Tracer

BY_STAGE, STEADY = "one call, by stage", "steady state"
BRACKETED = re.compile(r"<[^<>()]*>|\([^<>()]*\)")
WRAPPED = re.compile(r"cutlass::Kernel2?<(\w+)>")  # the argument is the kernel's real name
OPERATION = re.compile(r"CUDAFunctor_(\w+)|(\w+?)(?:CUDAKernelImpl|_kernel_cuda)")  # of PyTorch's generic kernels
NO_TILES = "Use impl=fused with launch=single or workload=decode, on an H100 or H200, with no swap."


@dataclass(frozen=True)
class Capture:
    """What one variant did under the profiler."""

    name: str
    mode: Method
    batches: int
    calls: int  # in a batch
    kernel_stages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # as in `Span`
    tiles: tuple[TileRun, ...] = ()  # of one batch, under profile=tiles
    tensor_stages: tuple[str, ...] = ()  # those whose GEMMs the tensor cores would serve well in this case


def literal(path: Path) -> str:
    """Both Nsight tools expand macros such as %p in the name of their report."""
    return str(path.absolute()).replace("%", "%%")


def label(name: str) -> str:
    """The name of a variant's range. ncu's export and PyTorch's ranges give a meaning to these characters."""
    return re.sub(r'[:"{}]', "_", name)


def stages_in(ranges: Iterable[str]) -> tuple[str, ...]:
    """The stages of the last of these ranges that is named after any, or else all of them."""
    named = [stages for name in ranges if set(stages := tuple(name.split("+"))) <= set(STAGES)]
    return named[-1] if named else STAGES


def short(name: str) -> str:
    """A demangled name without its return type, namespaces, template arguments and parameters."""
    if wrapped := WRAPPED.search(name):
        return wrapped[1]
    bare, found = name, 1
    while found:
        bare, found = BRACKETED.subn("", bare)
    base = re.split("[<(]", bare)[0].strip().removeprefix("void ").rpartition("::")[2] or name
    if "elementwise_kernel" in base and (operation := OPERATION.search(name)):
        return f"elementwise {(operation[1] or operation[2]).lower()}"
    return base


@dataclass(frozen=True)
class Activity:
    """A kernel, a copy or a fill on the device, or an operator or a named range on the host. In nanoseconds."""

    name: str
    start: int
    end: int
    launched: int = 0  # when the host asked for it


@dataclass(frozen=True)
class Trace:
    source: Tracer
    ranges: Sequence[Activity]  # on the host
    activities: Sequence[Activity]


def timeline(trace: Trace, capture: Capture) -> Timeline:
    steady = launched_in(trace, capture, STEADY)
    blocks = capture.batches * capture.calls
    size, rest = divmod(len(steady), blocks)
    if rest or not size:
        raise ToolError(
            f"The trace has {len(steady)} kernels for {blocks} calls of {capture.name}, and each call should launch as "
            "many as the next. Open the trace to see what ran."
        )
    busy_until = [steady[0].start]  # before each activity, and after the last
    for activity in steady:
        busy_until.append(max(busy_until[-1], activity.end))
    # The first block of a batch also waits for the batch's launch.
    firsts = [block * size for block in range(1, blocks) if block % capture.calls or capture.calls == 1]
    first = sorted(firsts, key=lambda first: busy_until[first + size] - busy_until[first])[len(firsts) // 2]
    block = steady[first : first + size]
    kernels = [
        Kernel(
            short(activity.name),
            capture.kernel_stages.get(short(activity.name), stages),
            start_us=(activity.start - block[0].start) / 1e3,
            duration_us=(activity.end - activity.start) / 1e3,
            own_us=max(activity.end - max(activity.start, busy), 0) / 1e3,
            gap_us=max(activity.start - busy, 0) / 1e3,
        )
        for activity, stages, busy in zip(block, attribute(block, trace, capture), busy_until[first:], strict=False)
    ]
    return Timeline(trace.source, capture.mode, tuple(kernels))


def launched_in(trace: Trace, capture: Capture, phase: str) -> list[Activity]:
    for outer in (found for found in trace.ranges if found.name == label(capture.name)):
        for inner in trace.ranges:
            if inner.name == phase and outer.start <= inner.start <= outer.end:
                inside = (found for found in trace.activities if inner.start <= found.launched <= inner.end)
                return sorted(inside, key=lambda activity: activity.start)
    raise ToolError(f"The trace has no range '{phase}' for {capture.name}. If NVTX_DISABLE is set, unset it.")


def attribute(block: Sequence[Activity], trace: Trace, capture: Capture) -> list[tuple[str, ...]]:
    """The stages of each activity, from its counterpart in the call that was made by stage."""
    known = launched_in(trace, capture, BY_STAGE)
    ranges = sorted(trace.ranges, key=lambda found: (found.start, -found.end))
    stages = [stages_in(r.name for r in ranges if r.start <= activity.launched <= r.end) for activity in known]
    if [short(a.name) for a in block] == [short(a.name) for a in known]:
        return stages
    matcher = SequenceMatcher(None, [a.name for a in block], [a.name for a in known], autojunk=False)
    matched: list[tuple[str, ...]] = []
    for _, start, end, known_start, known_end in matcher.get_opcodes():
        if end - start == known_end - known_start:
            matched += stages[known_start:known_end]
        else:  # no counterpart of its own, so any stage that it can lie in
            around = stages[known_start:known_end] or stages[max(known_start - 1, 0) : known_end + 1]
            matched += [tuple(dict.fromkeys(stage for some in around for stage in some)) or STAGES] * (end - start)
    return matched


def middle_block(records: Sequence[TileRun], calls: int) -> tuple[Tile, ...]:
    """Of two or more calls. No tile starts before the block ahead has ended, and times count from then."""
    size, rest = divmod(len(records), calls)
    if rest or not size:
        raise ToolError(f"{calls} calls ran {len(records)} tiles, and each should run as many. Is the card shared?")
    ordered = sorted(records, key=lambda record: record.started)
    first = calls // 2 * size
    origin = max(record.ended for record in ordered[:first])
    return tuple(
        Tile(
            stages=record.stages,
            sm=record.sm,
            worker=record.worker,
            row=record.row,
            column=record.column,
            asked_us=max(record.asked - origin, 0) / 1e3,
            started_us=max(record.started - origin, 0) / 1e3,
            ended_us=max(record.ended - origin, 0) / 1e3,
        )
        for record in ordered[first : first + size]
    )
