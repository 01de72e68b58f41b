"""Reads the records that a library built with `trace.cuh` switched on keeps of its tiles."""

import ctypes

from gpt2block.contract import Spec, TileRun
from gpt2block.native.abi import fields
from gpt2block.native.library import LaunchError

MOST_RECORDS = 1 << 18
STAGES = (("layernorm", "qkv"), ("attention",), ("proj",), ("layernorm", "mlp"), ("mlp",))  # by a record's number


class TileRecord(ctypes.Structure):
    _fields_ = fields(ctypes.c_uint64, "asked started ended") + fields(ctypes.c_int32, "sm worker stage row column")


def defines(spec: Spec) -> tuple[str, ...]:
    return ("GPT2_TRACE=1",) * spec.traced


def take(library: ctypes.CDLL) -> list[TileRun]:
    """Waits for the device, and gives the tiles that ran since the last call."""
    records, count = (TileRecord * MOST_RECORDS)(), ctypes.c_uint()
    if status := library.take_trace(records, MOST_RECORDS, ctypes.byref(count)):
        raise LaunchError(f"The trace of the tiles could not be read (CUDA error {status}).")
    if count.value > MOST_RECORDS:
        raise ValueError(f"A trace holds {MOST_RECORDS:,} tiles, and {count.value:,} ran. Lower batch= or seq=.")
    return [
        TileRun(STAGES[r.stage], r.sm, r.worker, r.row, r.column, r.asked, r.started, r.ended)
        for r in records[: count.value]
    ]
