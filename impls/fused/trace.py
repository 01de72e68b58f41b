"""Reads the records that a library built with `trace.cuh` switched on keeps of its tiles."""

import ctypes

from gpt2block.core.errors import UsageError
from gpt2block.core.spec import Spec, TileRun
from gpt2block.impls.fused.abi import TileRecord
from gpt2block.native.library import LaunchError

MOST_RECORDS = 1 << 18
STAGES = (("layernorm", "qkv"), ("attention",), ("proj",), ("layernorm", "mlp"), ("mlp",))  # by a record's number


def defines(spec: Spec) -> tuple[str, ...]:
    return ("GPT2_TRACE=1",) if spec.trace_tiles else ()


def take(library: ctypes.CDLL) -> list[TileRun]:
    """Waits for the device, and gives the tiles that ran since the last call."""
    records, count = (TileRecord * MOST_RECORDS)(), ctypes.c_uint()
    if status := library.take_trace(records, MOST_RECORDS, ctypes.byref(count)):
        raise LaunchError(f"The trace of the tiles could not be read (CUDA error {status}).")
    if count.value > MOST_RECORDS:
        raise UsageError(f"A trace holds {MOST_RECORDS:,} tiles, and {count.value:,} ran. Lower batch= or seq=.")
    return [
        TileRun(
            stages=STAGES[record.stage],
            sm=record.sm,
            worker=record.worker,
            row=record.row,
            column=record.column,
            asked=record.asked,
            started=record.started,
            ended=record.ended,
        )
        for record in records[: count.value]
    ]
