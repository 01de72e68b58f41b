"""From a kernel's counters to one sentence: what holds it back, the evidence, and what to try.

The rules are tried in order. Faults that waste a unit come before that unit's being busy, and stalls come last.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

SECTOR_BYTES = 32
SHORT_US = 5  # about half of this is what an empty kernel takes under Nsight Compute
BUSY_PCT = 60  # below this, Nsight Compute's own rule also blames latency
SATURATED_PCT = 80
SAME_PCT = 1  # the SMs' figure is that of their busiest unit, which may be the tensor cores
IDLE_TENSOR_PCT = 2  # some scalar instructions use that pipe too
FEW_WARPS_PCT = 25
FILLED = 0.75  # of the SMs, or of the waves
WASTEFUL = 1.5  # times the sectors or wavefronts that the same accesses need at best
OF_TRAFFIC = 0.25  # of the L2 cache's. Less waste than this is not worth a sentence
OF_CYCLES = 0.1


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of one kernel. Shares are percentages of a unit's peak, and what was not measured is 0."""

    duration_us: float
    cycles: float = 0
    tensor: float | None = None
    fp32: float = 0
    fp64: float = 0
    sm: float = 0
    l1: float = 0
    l2: float = 0
    dram: float = 0
    l2_bytes: float = 0
    local_bytes: float = 0
    sectors: float = 0  # of global memory
    ideal_sectors: float = 0
    wavefronts: float = 0  # of shared memory
    ideal_wavefronts: float = 0
    bank_conflicts: float = 0
    ctas: int = 0
    sms: int = 0
    waves: float = 0
    registers: int = 0
    occupancy: float = 0
    ctas_per_sm: Mapping[str, float] = field(default_factory=dict)  # that each resource would allow
    stalls: Mapping[str, float] = field(default_factory=dict)  # percentages, the largest first
    suits_tensor_cores: bool = False  # it does a stage's GEMM, at a size and in a precision that they serve


class Cause(NamedTuple):
    name: str
    sentence: str


def too_short(kernel: Evidence) -> str | None:
    if kernel.duration_us >= SHORT_US:
        return None
    return f"Too short to fill the card: much of its {kernel.duration_us:.1f} µs is the launch, so fuse it."


def uncoalesced(kernel: Evidence) -> str | None:
    waits = next(iter(kernel.stalls), None) in ("long_scoreboard", "lg_throttle") or kernel.l1 >= SATURATED_PCT
    if not waits or not 0 < WASTEFUL * kernel.ideal_sectors <= kernel.sectors:
        return None
    if (kernel.sectors - kernel.ideal_sectors) * SECTOR_BYTES < OF_TRAFFIC * kernel.l2_bytes:
        return None
    return (
        f"Uncoalesced global accesses: they touch {kernel.sectors / kernel.ideal_sectors:.1f}× the sectors that they "
        "need, so give a warp's lanes neighbouring addresses."
    )


def bank_conflicts(kernel: Evidence) -> str | None:
    """The hardware's counter also counts clashes with global loads, so the instructions' own figures must agree."""
    cycles = kernel.cycles * min(kernel.ctas, kernel.sms)
    if not 0 < OF_CYCLES * cycles <= kernel.bank_conflicts or kernel.wavefronts < WASTEFUL * kernel.ideal_wavefronts:
        return None
    return (
        f"Bank conflicts: they take {kernel.bank_conflicts / cycles:.0%} of shared memory's cycles, so pad or swizzle "
        "the tiles."
    )


def spills(kernel: Evidence) -> str | None:
    if not 0 < OF_TRAFFIC * kernel.l2_bytes <= kernel.local_bytes:
        return None
    return (
        f"Spills: {kernel.local_bytes / 1e6:,.1f} MB go through local memory at {kernel.registers} registers a thread, "
        "so keep less in each thread, and index its arrays by constants."
    )


def fp64(kernel: Evidence) -> str | None:
    if kernel.fp64 < BUSY_PCT:
        return None
    return f"Double precision: its pipe is {kernel.fp64:.0f}% busy, so look for a double, or a literal without an f."


def no_tensor_cores(kernel: Evidence) -> str | None:
    """With most SMs idle, even a kernel that uses them would show next to nothing."""
    if not kernel.suits_tensor_cores or kernel.tensor is None or kernel.tensor >= IDLE_TENSOR_PCT:
        return None
    if kernel.ctas < kernel.sms / 2:
        return None
    return f"No tensor cores to speak of: they are {kernel.tensor:.1f}% busy, so multiply with mma, wgmma or tl.dot."


def few_ctas(kernel: Evidence) -> str | None:
    if not 0 < kernel.ctas < FILLED * kernel.sms or busiest(kernel).share >= SATURATED_PCT:
        return None
    return f"Too few CTAs: {kernel.ctas} for {kernel.sms} SMs, so use smaller tiles or split the reduction."


def tail_wave(kernel: Evidence) -> str | None:
    """CTAs that share an SM also share its pipes, so the grid should divide by the SMs as well as by a full wave."""
    if not 0 < kernel.sms < kernel.ctas or busiest(kernel).share >= BUSY_PCT:
        return None
    for waves in (kernel.ctas / kernel.sms, kernel.waves):
        if waves > 1 and (filled := waves / math.ceil(waves)) < FILLED:
            return (
                f"A tail wave: {kernel.ctas:,} CTAs on {kernel.sms} SMs fill {filled:.0%} of {math.ceil(waves)} waves, "
                "so choose a tile that divides the work evenly."
            )
    return None


class Unit(NamedTuple):
    share: float
    name: str
    advice: str


def busiest(kernel: Evidence) -> Unit:
    tensor = kernel.tensor or 0
    if kernel.wavefronts > kernel.sectors:
        l1 = Unit(kernel.l1, "shared memory bandwidth", "give each thread a tile in registers, and read it in vectors")
    else:
        l1 = Unit(kernel.l1, "global accesses through L1", "reuse values from tiles in shared memory or registers")
    units = [
        Unit(tensor, "the tensor cores", "only less work or a narrower format gains much"),
        Unit(kernel.dram, "DRAM bandwidth", "move fewer bytes, by fusion or a narrower format"),
        Unit(kernel.l2, "L2 bandwidth", "reuse more of each load, with larger tiles or multicast"),
        l1,
    ]
    if kernel.fp32 >= BUSY_PCT:
        units.append(Unit(kernel.fp32, "fp32 arithmetic", "only less of it, or tensor cores, gain much"))
    elif kernel.sm > max(tensor, kernel.l1) + SAME_PCT:
        units.append(Unit(kernel.sm, "instruction throughput", "execute fewer, with vector loads and less indexing"))
    return max(units, key=lambda unit: unit.share)


def throughput(kernel: Evidence) -> str | None:
    unit = busiest(kernel)
    return f"Bound by {unit.name}, at {unit.share:.0f}% of peak: {unit.advice}." if unit.share >= BUSY_PCT else None


def low_occupancy(kernel: Evidence) -> str | None:
    """Kernels on the tensor cores hide latency with a pipeline, and have few warps by design."""
    if not 0 < kernel.occupancy < FEW_WARPS_PCT or (kernel.tensor or 0) >= IDLE_TENSOR_PCT or not kernel.waves:
        return None
    found = f"Too few warps to hide latency: occupancy is {kernel.occupancy:.0f}%"
    if kernel.waves < FILLED:
        return f"{found} and the SMs have room for more, so spread the work over more threads."
    if not kernel.ctas_per_sm:
        return None
    resource = min(kernel.ctas_per_sm, key=kernel.ctas_per_sm.__getitem__)
    if resource not in ("registers", "shared memory"):
        return None
    return f"{found}, limited by {resource}, so use less of that in each CTA."


STALLS = {
    "long_scoreboard": ("Waiting for loads", "keep more in flight, with a deeper pipeline or wider loads"),
    "lg_throttle": ("Too many global memory instructions", "use fewer and wider ones"),
    "short_scoreboard": ("Waiting for shared memory, shuffles or exponentials", "issue them further ahead of use"),
    "mio_throttle": ("Too many shared memory instructions", "use wider ones, and keep values in registers"),
    "barrier": ("Waiting at barriers", "do more between them, and even out the warps' work"),
    "membar": ("Waiting at memory fences", "use fewer, or a narrower scope"),
    "gmma": ("Waiting for wgmma", "queue the next one before waiting for the last"),
    "math_pipe_throttle": ("Bursts on one arithmetic pipe", "interleave them with other work"),
    "wait": ("Chains of dependent instructions", "interleave independent work, or run more warps"),
    "not_selected": ("Warps queue to issue", "execute fewer instructions, with vector loads and less indexing"),
    "no_instruction": ("Instruction cache misses", "unroll less"),
    "branch_resolving": ("Branches", "unroll the inner loop, and move conditions out of it"),
    "imc_miss": ("Constant cache misses", "pass fewer or smaller arguments"),
    "sleeping": ("Warps sleep", "shorten what they wait for"),
    "drain": ("Waiting for the last stores", "coalesce them, or start them earlier"),
}


def stall(kernel: Evidence) -> str | None:
    if not kernel.stalls:
        return None
    name, share = next(iter(kernel.stalls.items()))
    title, advice = STALLS.get(name, ("Stalled warps", "look at its hottest lines"))
    return f"{title}: {name} is {share:.0f}% of the stalls, so {advice}."


RULES: tuple[Callable[[Evidence], str | None], ...] = (
    too_short,
    uncoalesced,
    bank_conflicts,
    spills,
    fp64,
    no_tensor_cores,
    few_ctas,
    tail_wave,
    throughput,
    low_occupancy,
    stall,
)


def diagnose(kernel: Evidence) -> Cause:
    """A cause has the name of its rule, which result.json stores."""
    for rule in RULES:
        if sentence := rule(kernel):
            return Cause(rule.__name__, sentence)
    return Cause("unknown", "No unit is busy, and no stalls were measured.")
