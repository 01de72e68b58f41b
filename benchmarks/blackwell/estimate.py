"""Estimates the fused block's time on a B200, from its SASS and published figures. It measures nothing.

python -m benchmarks.blackwell.estimate     prints the table as CSV

A K block     the slower of the cost model's loads, and the rate of learn-cuda's hand-written pair GEMM
An epilogue   its SASS instructions at one a cycle and scheduler, or the special function unit's rate. Only a CTA's
              last is exposed
A launch      cuBLAS's time on 1024³, less the two terms above. PDL earns no credit
Attention     FlashAttention-4's causal rate at 1k tokens, or the longest tile at its long-sequence rate if that is
              slower. The SASS of our loop allows more
"""

import csv
import ctypes
import enum
import functools
import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

from gpt2block.core.arch import ARCHS
from gpt2block.core.family import STAGES
from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.families import gpt2
from gpt2block.impls import fused
from gpt2block.native import nvcc, sass
from gpt2block.native.abi import fields
from gpt2block.native.library import defines

B200 = 100
SMS = ARCHS[B200].sms
SPEC = Spec(
    **vars(gpt2.GPT2Architecture().hparams),
    family=gpt2.FAMILY,
    precision=find_precision("bf16"),
    causal=True,
    arch=B200,
)
WORKLOADS = {"prefill": (1, 1024), "batch": (8, 1024)}
TILE_ROWS, TILE_K, KEY_BLOCK = 128, 64, 128
WARPS_PER_SCHEDULER, MUFU_CYCLES = 2, 8  # of the consumers; and for a warp's ex2 or tanh, at 16 an SM and cycle
REDUCTION_CYCLES, REDUCTION_PER_OUTPUT = 1100, 0.1  # split-K, as fitted on an H100

# Published for a B200. Rates are FLOP or bytes in a microsecond.
CYCLES_PER_US = 2250e6 / SMS / 8192  # from the peak, at 8192 FLOP an SM and cycle
MEMORY_RATE = 7.7e6
PAIR_GEMM_RATE = 1300e6  # learn-cuda's persistent pair GEMM on 4096³, which takes 4 waves of tiles where 3.46 are full
SUSTAINED_RATE = PAIR_GEMM_RATE * 4 / (4096**2 / 256**2 / (SMS / 2))
SMALL_GEMM_US = 5.65  # cuBLAS on 1024³
LONG_ATTENTION_RATE, SHORT_ATTENTION_RATE = 840e6, 405e6  # FlashAttention-4, causal at head size 64: 16k tokens, and 1k


class Kind(enum.IntEnum):
    """Of a GEMM, as in tiles.cu."""

    PLAIN = 0
    NEEDS_MOMENTS = 1
    ADDS_RESIDUAL = 2


class Chosen(ctypes.Structure):
    _fields_ = fields(ctypes.c_int, "columns pair split_k slices reads_input waves k_blocks") + fields(
        ctypes.c_float, "k_block_cycles"
    )

    def __str__(self) -> str:
        return f"{TILE_ROWS * self.pair} × {self.columns}" + (f", split-K {self.split_k}" if self.split_k > 1 else "")

    @property
    def name(self) -> str:
        return f"GemmTile<{self.columns},{self.pair},{self.split_k},{str(bool(self.reads_input)).lower()}>"

    @property
    def mainloop_us(self) -> float:
        """Of one tile."""
        flop = 2 * TILE_ROWS * self.columns * TILE_K
        return self.k_blocks * max(self.k_block_cycles / CYCLES_PER_US, flop * SMS / SUSTAINED_RATE)


class Row(NamedTuple):
    kernel: str
    tile: str
    us: float


@functools.cache
def cost_model() -> ctypes.CDLL:
    unit = CudaUnit(Path(__file__).with_name("tiles.cu"), B200, defines(SPEC.precision))
    library = ctypes.CDLL(str(nvcc.build([unit])))
    library.choose.restype = Chosen
    return library


def choose(rows: int, inputs: int, outputs: int, kind: Kind) -> Chosen:
    return cost_model().choose(rows, inputs, outputs, kind, SMS)


@functools.cache
def machine_code() -> dict[str, str]:
    units = [unit for stage in STAGES for unit in fused.ON_BLACKWELL.cuda_units(stage, SPEC)]
    return {code.kernel: code.text for compiled in nvcc.compile_all(units) for code in sass.listings(compiled)}


def consumers_code(name: str) -> str:
    """From where they get their registers to the barrier at the kernel's end."""
    (text,) = (text for kernel, text in machine_code().items() if kernel.startswith(name))
    return text.partition("USETMAXREG.TRY_ALLOC")[2].partition("BAR.SYNC")[0]


def issue_us(code: str) -> float:
    """The longer of issuing every instruction once, and of the special function unit's share."""
    return WARPS_PER_SCHEDULER * max(code.count("\n"), MUFU_CYCLES * code.count("MUFU")) / CYCLES_PER_US


def epilogue_us(kernel: str, tile: Chosen) -> tuple[float, float]:
    """All of a tile's, and the part that follows its main loop."""
    code = consumers_code(f"{kernel}<Gemm<{tile.name}")
    reduction = (
        (tile.split_k > 1) * (REDUCTION_CYCLES + REDUCTION_PER_OUTPUT * TILE_ROWS * tile.columns) / CYCLES_PER_US
    )
    whole = tile.slices * issue_us(code) + reduction
    return whole, whole - issue_us(code.rpartition("LDS")[0] if tile.reads_input else code.partition("LDTM")[0])


@functools.cache
def launch_us() -> float:
    """What is left of cuBLAS's time for a small GEMM, beside the main loop and the epilogue that ours would have."""
    tile = choose(1024, 1024, 1024, Kind.PLAIN)
    return SMALL_GEMM_US - tile.mainloop_us - epilogue_us("norm_qkv", tile)[1]


def gemm(kernel: str, rows: int, inputs: int, outputs: int, kind: Kind) -> Row:
    tile = choose(rows, inputs, outputs, kind)
    whole, exposed = epilogue_us(kernel, tile)
    later_tile = tile.mainloop_us + whole if tile.reads_input else max(tile.mainloop_us, whole)
    busy = tile.mainloop_us + (tile.waves - 1) * later_tile + exposed
    return Row(kernel, str(tile), launch_us() + busy)


def attention(batch: int, seq: int) -> Row:
    """The longer of its longest tile, and of the whole at FlashAttention-4's rate, which includes a launch."""
    later_block = re.findall(r"(?s)LDTM(?:(?!STTM).)*?VOTE", consumers_code("attention<Attention<AllKeys"))[0]
    block_flop = 4 * TILE_ROWS * KEY_BLOCK * SPEC.head_dim
    block_us = max(issue_us(later_block), block_flop * SMS / LONG_ATTENTION_RATE)
    longest = launch_us() + math.ceil(seq / KEY_BLOCK) * block_us
    return Row("attention", "128 × 128", max(longest, 2 * batch * seq**2 * SPEC.width / SHORT_ATTENTION_RATE))


def kernels(batch: int, seq: int) -> list[Row]:
    rows, width, inner = batch * seq, SPEC.width, SPEC.inner
    takes_own_moments = choose(rows, width, 3 * width, Kind.NEEDS_MOMENTS).reads_input
    return [
        *([] if takes_own_moments else [Row("row_moments", "", launch_us() + 2 * rows * width / MEMORY_RATE)]),
        gemm("norm_qkv", rows, width, 3 * width, Kind.NEEDS_MOMENTS),
        attention(batch, seq),
        gemm("proj", rows, width, width, Kind.ADDS_RESIDUAL),
        gemm("norm_fc", rows, width, inner, Kind.PLAIN),
        gemm("mlp_out", rows, inner, width, Kind.ADDS_RESIDUAL),
    ]


def main() -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("workload", "kernel", "tile", "estimated_us"))
    for workload, shape in WORKLOADS.items():
        writer.writerows((workload, row.kernel, row.tile, f"{row.us:.1f}") for row in kernels(*shape))


if __name__ == "__main__":
    main()
