"""Says in one sentence what holds a kernel back."""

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
