"""From the records that a megakernel keeps of its tiles to one block in the steady state, and its stages."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block.core.span import TileRun
from gpt2block.profiling.capture import ProfileError
from gpt2block.results.run import Tile

ADVICE = "Use impl=fused with launch=single or workload=decode, on an H100 or H200, with no swap."


@dataclass(frozen=True)
class Phase:
    """The tiles of one stage. Times are in µs."""

    stages: tuple[str, ...]
    tiles: int
    sms: int
    start: float
    end: float
    wait: float  # of the median tile
    work: float


def middle_block(records: Sequence[TileRun], calls: int) -> tuple[Tile, ...]:
    """Of two or more calls. No tile starts before the block ahead has ended, and times count from then."""
    size, rest = divmod(len(records), calls)
    if rest or not size:
        raise ProfileError(f"{calls} calls ran {len(records)} tiles, and each should run as many. Is the card shared?")
    ordered, first = sorted(records, key=lambda record: record.started), calls // 2 * size
    origin = max(record.ended for record in ordered[:first])

    def tile(record: TileRun) -> Tile:
        asked, started, ended = (max(time - origin, 0) / 1e3 for time in (record.asked, record.started, record.ended))
        return Tile(record.stages, record.sm, record.worker, record.row, record.column, asked, started, ended)

    return tuple(map(tile, ordered[first : first + size]))


def phases(tiles: Sequence[Tile]) -> list[Phase]:
    def phase(stages: tuple[str, ...], own: list[Tile]) -> Phase:
        span = min(tile.started_us for tile in own), max(tile.ended_us for tile in own)
        wait = statistics.median(tile.started_us - tile.asked_us for tile in own)
        work = statistics.median(tile.ended_us - tile.started_us for tile in own)
        return Phase(stages, len(own), len({tile.sm for tile in own}), *span, wait, work)

    groups = itertools.groupby(sorted(tiles, key=lambda tile: tile.stages), key=lambda tile: tile.stages)
    return sorted((phase(stages, list(own)) for stages, own in groups), key=lambda phase: phase.start)
