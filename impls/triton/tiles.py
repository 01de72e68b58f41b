"""Tile shapes by card, and the rules that choose among them. `params.<stage>.<field>` overrides any field.

A precision here is a `matmul`, or `mixed` for fp16 GEMMs of fp32 storage.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from gpt2block.core.errors import UsageError
from gpt2block.core.impl import require_tunables
from gpt2block.native.triton_launch import Card


class NormTile(NamedTuple):
    block_m: int
    num_warps: int


class GemmTile(NamedTuple):
    block_m: int
    block_n: int  # a power of two, or the sum of two
    block_k: int
    num_warps: int
    num_stages: int
    persistent: bool = False
    tma: bool = False


class AttentionTile(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    tma: bool = False


class Rating(NamedTuple):
    """What a GEMM tile costs an SM: `block_m * block_n * (inputs + overhead) / speed`."""

    speed: float  # of its main loop, as a share of the table's best. Small tiles load more for each MMA
    overhead: int  # its start and its epilogue, where nothing hides them, in elements of K
    takes_residual: bool = True  # a residual needs shared memory of its own, to change layout in


Table = Mapping[GemmTile, Rating]

HOPPER: Table = {
    # One program to an SM. Deep pipelines hide the weights' trip from device memory, and keep a second program off an
    # SM while another SM is free.
    GemmTile(64, 32, 128, 4, 6, tma=True): Rating(0.30, 640),  # few rows
    GemmTile(64, 48, 128, 4, 6, tma=True): Rating(0.39, 620),  # 128 x 3072 in 128 tiles
    GemmTile(64, 96, 128, 4, 5, tma=True): Rating(0.60, 560),  # 1024 x 768 in 128 tiles
    GemmTile(128, 144, 64, 8, 5, tma=True): Rating(0.85, 380),  # 1024 x 2304 in 128 tiles
    GemmTile(128, 192, 64, 8, 5, tma=True): Rating(0.97, 340),  # 1024 x 3072 in 128 tiles
    # Many tiles to an SM. The output passes through shared memory beside the pipeline, which costs a stage. ptxas
    # serialises the MMAs of a persistent tile with two accumulators, so these are powers of two.
    GemmTile(128, 128, 64, 8, 5, persistent=True, tma=True): Rating(0.86, 170),
    GemmTile(128, 256, 64, 8, 3, persistent=True, tma=True): Rating(1.0, 150, takes_residual=False),
}
BLACKWELL: Table = {  # tcgen05 wants 128 rows
    GemmTile(128, 64, 64, 4, 6, tma=True): Rating(0.6, 600),
    GemmTile(128, 128, 64, 8, 5, tma=True): Rating(0.85, 600),
    GemmTile(128, 192, 64, 8, 5, tma=True): Rating(1.0, 600),  # at 256 columns a folded LayerNorm's epilogue spills
}
AMPERE: Table = {  # 163 KB of shared memory
    GemmTile(64, 64, 64, 4, 4): Rating(0.6, 100),
    GemmTile(128, 128, 64, 8, 3): Rating(1.0, 100),
}
CONSUMER: Table = {  # 99 KB
    GemmTile(64, 64, 64, 4, 3): Rating(0.7, 100),
    GemmTile(128, 128, 32, 8, 4): Rating(1.0, 100),
}
# Large, because the interpreter's time goes by the step, and with every path of the Hopper tiles, for a CPU to check.
INTERPRETED: Table = {
    GemmTile(64, 192, 64, 4, 1, tma=True): Rating(1.0, 0),
    GemmTile(128, 128, 64, 4, 1, persistent=True, tma=True): Rating(1.0, 0),
}
GEMM_TABLES = {0: INTERPRETED, 80: AMPERE, 90: HOPPER, 100: BLACKWELL, 103: BLACKWELL}

# fp32 storage doubles the bytes and passes through registers to be rounded. These fit in every card.
FP32_GEMMS = {
    "fp32": GemmTile(64, 64, 16, 4, 3),  # no tensor cores: both operands of a step sit in registers
    "tf32": GemmTile(128, 64, 32, 8, 3),
    "mixed": GemmTile(128, 64, 32, 8, 4),
}


@functools.lru_cache(maxsize=1024)
def for_gemm(card: Card, precision: str, rows: int, inputs: int, outputs: int, residual: bool) -> GemmTile:
    """The tile with which the busiest SM finishes first."""
    if card.arch and precision in FP32_GEMMS:
        return FP32_GEMMS[precision]
    if precision == "int4":  # its tiles pass through registers, and few rows need many narrow ones
        return GemmTile(16, 32, 128, 4, 4) if rows <= 16 else GemmTile(64, 64, 64, 4, 3)
    table = GEMM_TABLES.get(card.arch, CONSUMER)

    def cost(tile: GemmTile) -> float:
        speed, overhead, _ = table[tile]
        waves = cdiv(cdiv(rows, tile.block_m) * cdiv(outputs, tile.block_n), card.sms)
        # A persistent program hides the start of every tile but its first, which about doubles that one's overhead.
        return tile.block_m * tile.block_n * (waves * (inputs + overhead) + tile.persistent * overhead) / speed

    best = min((tile for tile in table if table[tile].takes_residual or not residual), key=cost)
    return best._replace(block_k=2 * best.block_k) if precision == "fp8" else best  # a step has the same bytes


def for_attention(card: Card, precision: str, heads: int, seq: int, head_dim: int) -> AttentionTile:
    """`heads` counts those of the whole batch."""
    wide = head_dim > 64
    if card.arch == 0:
        return AttentionTile(64, 32, 4, 1, tma=True)
    if precision == "fp32":
        return AttentionTile(32, 16 if wide else 32, 4, 2)
    if precision in ("tf32", "mixed"):
        return AttentionTile(64, 32, 4, 1 if wide else 2)
    if card.arch == 90:
        few = heads * cdiv(seq, 128) < 2 * card.sms
        return AttentionTile(64, 64 if wide else 128, 4, 3, tma=True) if few else AttentionTile(128, 64, 8, 3, tma=True)
    if card.arch in (100, 103):
        return AttentionTile(128, 64, 8 if wide else 4, 2, tma=True)
    return AttentionTile(64, 32 if wide else 64, 4, 3)


def for_layernorm(card: Card, width: int) -> NormTile:
    """32 elements to a thread: up to a width of 1024 a row stays in one warp, and its reductions need no barrier."""
    return NormTile(1 if card.arch else 64, min(16, max(1, next_power_of_2(width) // 1024)))


def accumulator_widths(block_n: int) -> tuple[int, int]:
    """A GEMM tile is one accumulator, or two side by side. The second width is 0 for a power of two."""
    left = 1 << (block_n.bit_length() - 1)
    return left, block_n - left


def check_tunables(stage: str, given: Mapping[str, Any], card_has_tma: bool) -> None:
    kind: Any = {"layernorm": NormTile, "attention": AttentionTile}.get(stage, GemmTile)
    require_tunables(stage, given, kind._fields)
    sides = [1 << bits for bits in range(0 if kind is NormTile else 4, 9)]
    pairs = sorted({*sides, *(a + b for a in sides for b in sides if a + b <= 256)})
    choices: dict[str, list[Any]] = {
        "block_m": sides,
        "block_n": pairs if kind is GemmTile else sides,
        "block_k": sides,
        "num_warps": [1, 2, 4, 8, 16, 32],
        "num_stages": list(range(1, 13)),
        "persistent": [False, True],
        "tma": [False, True] if card_has_tma else [False],
    }
    for name, value in given.items():
        if not isinstance(value, int) or value not in choices[name]:
            offer = ", ".join(str(choice).lower() for choice in choices[name])
            raise UsageError(f"params.{stage}.{name}={value} does not suit triton's kernel here. Choose from {offer}.")
