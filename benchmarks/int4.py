"""Measures a linear layer with four-bit weights on this machine's card, beside PyTorch's int4 and cuBLAS in bf16.

    python -m benchmarks.int4 > int4.csv
    python -m benchmarks.int4 --sweep sweep.png > sweep.csv    the largest layer, from 1 to 1024 rows

A time is one call's in a CUDA graph that goes through enough copies of the weights to leave none in L2. The roofline is
the longer of the bytes at BANDWIDTH and the products at PEAK. A wrong result ends the run.
"""

import csv
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpt2block.ops  # noqa: F401
from benchmarks.masked import require_right
from benchmarks.operators import BANDWIDTH, medians, sweep_arguments
from gpt2block.core import int4
from gpt2block.core.precision import INT4_BYTES
from gpt2block.impls import _libs_int4
from gpt2block.report.charts import canvas
from gpt2block.results.copies import L2_FACTOR, LARGEST_L2, MOST_COPIES
from gpt2block.verify import tolerance

PEAK = 790e12  # FLOP a second: what cuBLAS reaches in bf16 on an H100 SXM
LAYERS = (768, 3072), (2048, 16384), (4096, 14336)  # inputs and outputs
ROWS, SWEPT_ROWS = (1, 16, 64), (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
BF16, ROOFLINE = "bf16", "roofline"

Contender = tuple[Callable[[Tensor], Any], Callable[[Tensor, Any], Tensor]]  # packs a weight, and applies that
CONTENDERS: dict[str, Contender] = {
    "cuda": (torch.ops.gpt2block.cuda_int4_pack, torch.ops.gpt2block.cuda_int4_linear),
    "triton": (torch.ops.gpt2block.triton_int4_pack, torch.ops.gpt2block.triton_int4_linear),
    "PyTorch's int4": (lambda weight: _libs_int4.pack(weight, None), _libs_int4.linear),
    BF16: (torch.clone, F.linear),
}


def roofline_us(rows: int, layer: tuple[int, int], weight_bytes: float) -> float:
    weights = layer[0] * layer[1]
    return 1e6 * max((weights * weight_bytes + 2 * rows * sum(layer)) / BANDWIDTH, 2 * rows * weights / PEAK)


def measure(layer: tuple[int, int], counts: Sequence[int], like: Tensor) -> Iterator[tuple[int, dict[str, float]]]:
    """For each count of rows, each contender's microseconds."""
    weight = like.new_empty(layer[::-1]).normal_(0, 0.02)
    dequantised = int4.rounded_weight(weight)
    copies = min(int(L2_FACTOR * LARGEST_L2 / (weight.numel() * INT4_BYTES)) + 1, MOST_COPIES)
    packed = {
        name: [pack(dequantised if name == BF16 else weight) for _ in range(copies)]
        for name, (pack, _) in CONTENDERS.items()
    }

    def through_copies(name: str, x: Tensor) -> list[Tensor]:
        return [CONTENDERS[name][1](x, each) for each in packed[name]]

    for rows in counts:
        x = like.new_empty(rows, layer[0]).normal_()
        exact, stock = F.linear(x.float(), dequantised.float()), F.linear(x, dequantised)
        for name in CONTENDERS:
            require_right(
                f"{name} on {rows} rows of {layer}", through_copies(name, x)[-1], exact, stock, tolerance.PROBE
            )
        times = medians({name: functools.partial(through_copies, name, x) for name in CONTENDERS}, 1, like.device)
        yield rows, {name: micros / copies for name, micros in times.items()}


def draw(layer: tuple[int, int], times: dict[int, dict[str, float]], file: str) -> None:
    curves = {name: [own[BF16] / own[name] for own in times.values()] for name in CONTENDERS if name != BF16}
    curves[ROOFLINE] = [roofline_us(rows, layer, 2) / roofline_us(rows, layer, INT4_BYTES) for rows in times]
    ridge = INT4_BYTES * PEAK / (2 * BANDWIDTH)  # rows, at which the products take as long as the weights
    with canvas.style():
        figure = canvas.titled(
            "Four-bit weights against bf16", "{} inputs and {} outputs, with cold weights".format(*layer), 5
        )
        axes = canvas.plot_area(figure, 0.9, canvas.MARGIN, 0.7)
        for (name, curve), colour in zip(curves.items(), canvas.LINE_COLOURS, strict=False):
            axes.plot(list(times), curve, "--" if name == ROOFLINE else "o-", color=colour, label=name)
        axes.axvline(ridge, color=canvas.MUTED, linestyle=":", label=f"bound by memory up to {ridge:.0f} rows")
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(times), list(map(str, times)))
        axes.set(xlabel="Rows", ylabel="Speed-up over cuBLAS in bf16", ylim=(0, None))
        axes.grid()
        axes.legend()
        figure.savefig(file)


def table_rows(like: Tensor, plot: str | None) -> Iterator[Sequence[str]]:
    yield "inputs", "outputs", "rows", "contender", "us"
    for layer in LAYERS[-1:] if plot else LAYERS:
        times = dict(measure(layer, SWEPT_ROWS if plot else ROWS, like))
        for rows, own in times.items():
            yield from ((*map(str, (*layer, rows)), name, f"{micros:.2f}") for name, micros in own.items())
        if plot:
            draw(layer, times, plot)


def main() -> None:
    csv.writer(sys.stdout).writerows(table_rows(*sweep_arguments(__doc__)))


if __name__ == "__main__":
    main()
