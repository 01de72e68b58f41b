"""From the records that a megakernel keeps of its tiles to one block in the steady state."""

from collections.abc import Sequence

from gpt2block.core.span import TileRun
from gpt2block.native.tools import ToolError
from gpt2block.results.run import Tile

ADVICE = "Use impl=fused with launch=single or workload=decode, on an H100 or H200, with no swap."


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
