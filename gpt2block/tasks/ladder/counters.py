"""The counters that explain a step, read from the table that `profile=ncu` leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpt2block.profiling import ncu
from gpt2block.profiling.capture import label, stages_in


@dataclass(frozen=True)
class Counter:
    title: str
    metric: str | None  # under Nsight Compute's name. None counts the kernels
    kind: Literal["count", "percent", "ratio"] = "count"


SECTORS = Counter("global sectors", "memory_l2_theoretical_sectors_global")
WAVEFRONTS = Counter("shared wavefronts", "memory_l1_wavefronts_shared")
INSTRUCTIONS = Counter("instructions", "inst_executed")
CONFLICTS = Counter("bank conflicts", ncu.CONFLICTS)
MEMORY_STALLS = Counter(
    "memory stalls", "smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio", "ratio"
)
TENSOR = Counter("tensor cores busy", ncu.TENSOR, "percent")
KERNELS = Counter("kernels", None)


def total(counter: Counter, table: Sequence[ncu.Row], variant: str, stage: str | None) -> float | None:
    """Over a variant's kernels for `stage`, or all of them. Counts add up, and the others are weighted by time."""
    ranges = ((row, ncu.ranges_of(row)) for row in table)
    rows = [row for row, names in ranges if label(variant) in names and stage in (None, *stages_in(names))]
    if counter.metric is None:
        return len(rows) or None
    pairs = [(ncu.number(row, counter.metric), ncu.number(row, ncu.DURATION)) for row in rows]
    known = [(value, time) for value, time in pairs if value is not None and time]
    if not rows or len(known) < len(rows):
        return None
    if counter.kind == "count":
        return sum(value for value, _ in known)
    return sum(value * time for value, time in known) / sum(time for _, time in known)
