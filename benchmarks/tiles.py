"""Times every candidate tile of the Hopper kernels, beside the cost model's choice and cuBLASLt or cuDNN.

    python benchmarks/tiles.py 1x1024x768 4x200x1024 > tiles.csv

A shape is BATCHxSEQxWIDTH. Each line has one layer of one shape: `chosen` is what `impl=cuda` runs, and the other
columns are tiles, as in `params`. A tile that beats `chosen` belongs in gemm_tiles.cuh's lists, or its rates are off.
`--chosen` leaves the other tiles out. Nothing is verified here.
"""

import argparse
import csv
import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.families import gpt2
from gpt2block.impls import cuda
from gpt2block.impls._architectures import HOPPER
from gpt2block.native import nvcc

ROUNDS, HEAD = 5, 64
FEWEST_CALLS, MOST_CALLS, BATCH_FLOPS = 2, 48, 2e11  # a batch overflows L2 with weights, or has these FLOPs
PLAIN = [  # block_m, block_n, teams, multicast
    *((64, n, 2, 1) for n in (32, 64, 96, 128, 160, 192)),
    *((64, n, 2, 2) for n in (64, 96, 128, 192)),
    *((128, n, 1, multicast) for n in (64, 96, 128, 160, 192, 224, 256) for multicast in (1, 2)),
    (128, 96, 2, 1),
    *((128, n, 2, 2) for n in (96, 128, 160, 192)),
]
SPLIT = [(64, 32, 2), (128, 96, 2), *itertools.product((64, 128), (64, 128), (2, 4))]  # block_m, block_n, split_k
TILES = {
    "chosen": {},
    **{"{}x{}/t{}m{}".format(*tile): dict(zip(HOPPER.gemm_tunables, tile, strict=True)) for tile in PLAIN},
    **{f"{m}x{n}/k{k}": {"block_m": m, "block_n": n, "teams": 1, "split_k": k} for m, n, k in SPLIT},
}
CLUSTERS = {"chosen": {}, "cluster1": {"cluster": 1}, "cluster2": {"cluster": 2}}
Variants = dict[str, dict[str, Any]]  # by stage, each candidate's params
VARIANTS: Variants = {
    "qkv": {name: tile for name, tile in TILES.items() if "split_k" not in tile},
    "proj": TILES,
    "attention": CLUSTERS,
}


def build(variants: Variants) -> None:
    def units(stage: str, params: dict[str, int]) -> list[CudaUnit]:
        spec = Spec(
            **vars(gpt2.GPT2Architecture().hparams),
            family=gpt2.FAMILY,
            precision=find_precision("bf16"),
            causal=True,
            arch=HOPPER.archs[0],
            params={stage: params},
        )
        return list(cuda.IMPL.cuda_units(stage, spec))

    nvcc.compile_all([unit for stage, tiles in variants.items() for p in tiles.values() for unit in units(stage, p)])


def calls_in_a_batch(flops: int) -> int:
    return min(max(round(BATCH_FLOPS / flops), FEWEST_CALLS), MOST_CALLS)


@functools.cache
def pool_keeper() -> torch.cuda.CUDAGraph:
    """Lends its memory pool to every batch. A pool lasts only as long as one of its graphs."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
    return graph


def micros(calls: list[Callable[[], Tensor]]) -> str:
    """The median time of one call, back to back in a graph."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool_keeper().pool())  # torch.cuda.graph would also empty the cache, which is slow
    for call in calls:
        call()
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return f"{statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / len(calls):.2f}"


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def linear(rows: int, k: int, columns: int, adds: bool, variants: Variants) -> dict[str, str]:
    x, bias = normal(rows, k), normal(columns)
    weights = [normal(k, columns) / k**0.5 for _ in range(calls_in_a_batch(2 * rows * k * columns))]
    packed = [cuda.pack_qkv(weight, bias) for weight in weights]  # every tile reads the same layout
    # Each call has a residual of its own, which like a block's was written long before. cuBLASLt adds to it in place.
    rests = [(bias, normal(rows, columns)) if adds else (bias,) for _ in weights]
    calls = list(zip(weights, packed, rests, strict=True))
    library, stage = (Tensor.addmm_, cuda.proj) if adds else (torch.addmm, cuda.qkv)
    times = {"library": micros([functools.partial(library, rest[-1], x, w) for w, _, rest in calls])}
    for name, params in variants["proj" if adds else "qkv"].items():
        times[name] = micros([functools.partial(stage, x, w, *rest, packed=p, **params) for w, p, rest in calls])
    return times


def attention(batch: int, seq: int, width: int, variants: Variants) -> dict[str, str]:
    q, k, v = normal(batch, seq, 3, width // HEAD, HEAD).unbind(2)
    copies = calls_in_a_batch(2 * batch * seq * seq * width)
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        library = functools.partial(torch.nn.functional.scaled_dot_product_attention, *heads_first, is_causal=True)
        times = {"library": micros([library] * copies)}
    for name, params in variants["attention"].items():
        times[name] = micros([functools.partial(cuda.attention, q, k, v, True, HEAD**-0.5, **params)] * copies)
    return times


def shape(text: str) -> tuple[int, int, int]:
    batch, seq, width = map(int, text.split("x"))
    return batch, seq, width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", type=shape)
    parser.add_argument("--chosen", action="store_true")
    options = parser.parse_args()
    variants: Variants = {stage: {"chosen": {}} for stage in VARIANTS} if options.chosen else VARIANTS
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("These kernels need an H100 or H200.")
    build(variants)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    columns = dict.fromkeys(itertools.chain(["shape", "layer", "library"], variants["proj"], variants["attention"]))
    writer = csv.DictWriter(sys.stdout, columns)
    writer.writeheader()
    for batch, seq, width in options.shapes:
        label = f"{batch}x{seq}x{width}"
        for layer, k, features in (("qkv", 1, 3), ("proj", 1, 1), ("fc", 1, 4), ("out", 4, 1)):
            times = linear(batch * seq, k * width, features * width, adds=features == 1, variants=variants)
            writer.writerow({"shape": label, "layer": layer, **times})
        writer.writerow({"shape": label, "layer": "attention", **attention(batch, seq, width, variants)})


if __name__ == "__main__":
    main()
