"""Measures one-token attention over a paged cache on this machine's card, in bf16.

    python -m benchmarks.paged > paged.csv                      beside cuDNN on a dense cache
    python -m benchmarks.paged --sweep sweep.png > sweep.csv    over the ratio of heads, the splits and the page size

A time is one call's in a CUDA graph that goes through enough caches to leave none in L2. Tables are shuffled. `share`
counts the keys and values once. A wrong result ends the run.
"""

import csv
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpt2block.ops  # noqa: F401
from benchmarks.masked import require_right
from benchmarks.operators import BANDWIDTH, medians, sweep_arguments
from gpt2block.core.family import Hyperparameters
from gpt2block.core.paged_cache import PagedCache
from gpt2block.impls import eager
from gpt2block.report.charts import canvas
from gpt2block.results.copies import L2_FACTOR, LARGEST_L2, MOST_COPIES
from gpt2block.verify import tolerance

IMPLS = ("cuda", "triton")
CUDNN = "cuDNN, dense"
FEWEST_COPIES = 4


@dataclass(frozen=True)
class Case:
    heads: int
    kv_heads: int
    head_dim: int
    batch: int
    keys: int  # of the average row
    page_size: int = 16
    kv_dtype: str | None = None
    uneven: bool = False  # one row has half of all the keys, the next a quarter, and so on
    splits: int = 0

    def __str__(self) -> str:
        name = f"{self.heads} on {self.kv_heads} of {self.head_dim}, {self.batch} × {self.keys}"
        return name + ", FP8" * bool(self.kv_dtype) + ", uneven" * self.uneven

    @property
    def lengths(self) -> list[int]:
        if not self.uneven:
            return [self.keys] * self.batch
        others = [max(self.batch * self.keys >> (row + 1), 1) for row in range(1, self.batch)]
        return [self.batch * self.keys - sum(others), *others]

    @property
    def cache_bytes(self) -> int:
        return 2 * self.batch * self.keys * self.kv_heads * self.head_dim * (1 if self.kv_dtype else 2)


LARGE = Case(32, 8, 128, 64, 1024), Case(32, 8, 128, 16, 8192)
TABLE = [
    *(
        Case(*heads, *size)
        for heads in ((12, 12, 64), (32, 8, 64), (32, 8, 128))
        for size in ((1, 1024), (8, 1024), (64, 1024), (16, 8192))
    ),
    *(replace(case, kv_dtype="fp8") for case in LARGE),
    *(replace(case, uneven=True) for case in LARGE),
]
SWEPT = Case(32, 8, 128, 16, 2048)
SWEEPS = {
    "Query heads to a KV head": {group: replace(SWEPT, heads=8 * group) for group in (1, 2, 4, 7, 8, 16)},
    "Splits of a row": {splits: replace(SWEPT, splits=splits) for splits in (1, 2, 4, 8, 12, 24, 64)},
    "Page size": {size: replace(SWEPT, page_size=size) for size in (1, 4, 16, 64, 256)},
}


def filled_cache(case: Case, q: Tensor) -> PagedCache:
    """Its `past` holds the rows' lengths. A row's table has only the pages that it needs, and then page 0."""
    counts = torch.tensor([math.ceil(length / case.page_size) for length in case.lengths], device=q.device)
    hparams = Hyperparameters(
        width=1, heads=case.heads, kv_heads=case.kv_heads, head_dim=case.head_dim, inner=1, eps=0, scale=1
    )
    cache = PagedCache.allocate(q, 1, int(counts.sum()) * case.page_size, hparams, case.page_size, case.kv_dtype)
    cache.scatter(*q.new_empty(2, 1, cache.capacity, case.kv_heads, case.head_dim).normal_())
    needed = torch.arange(int(counts.max()), device=q.device) < counts[:, None]
    pages = torch.zeros_like(needed, dtype=torch.int32).masked_scatter_(needed, cache.pages)
    return replace(cache, pages=pages, past=torch.tensor(case.lengths, dtype=torch.int32, device=q.device))


def attend(impl: str, q: Tensor, cache: PagedCache, splits: int) -> Tensor:
    scales = dict(zip(("k_scale", "v_scale"), cache.scales, strict=False))
    return getattr(torch.ops.gpt2block, f"{impl}_paged_attention")(
        q, cache.k, cache.v, cache.pages, cache.past, splits=splits, **scales
    )


def on_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True)


def by_pytorch(case: Case, q: Tensor, cache: PagedCache) -> Tensor:
    """In the type of `q`, a row at a time."""
    rows = []
    for row, length in enumerate(case.lengths):
        own = replace(cache, pages=cache.pages[row, None, : math.ceil(length / case.page_size)])
        k, v = (tensor[:, :length].to(q.dtype) for tensor in own.gather())
        with sdpa_kernel(SDPBackend.MATH):
            rows.append(eager.attention(q[row, None], k, v, False, case.head_dim**-0.5))
    return torch.cat(rows).flatten(1)


def measure(case: Case, like: Tensor, with_cudnn: bool = False) -> dict[str, float]:
    q = like.new_empty(case.batch, 1, case.heads, case.head_dim).normal_()
    copies = min(max(L2_FACTOR * LARGEST_L2 // case.cache_bytes, FEWEST_COPIES), MOST_COPIES)
    first = filled_cache(case, q)
    caches = [replace(first, k=first.k.clone(), v=first.v.clone()) for _ in range(copies)]
    exact, stock = by_pytorch(case, q.float(), first), by_pytorch(case, q, first)
    calls: dict[str, list[Callable[[], Tensor]]] = {}
    for impl in IMPLS:
        calls[impl] = [functools.partial(attend, impl, q, cache, case.splits) for cache in caches]
        require_right(f"{impl} on {case}", calls[impl][-1]().flatten(1), exact, stock, tolerance.PROBE)
    if with_cudnn:
        dense = ([tensor.transpose(1, 2).contiguous() for tensor in cache.gather()] for cache in caches)
        calls[CUDNN] = [functools.partial(on_cudnn, q, *kv) for kv in dense]
    runs = {name: functools.partial(lambda own: [call() for call in own], own) for name, own in calls.items()}
    return {name: micros / copies for name, micros in medians(runs, 1, q.device).items()}


def figures(case: Case, micros: float) -> tuple[str, str]:
    return f"{micros:.2f}", f"{case.cache_bytes / (micros * 1e-6) / BANDWIDTH:.3f}"


def table_rows(like: Tensor) -> Iterator[Sequence[str]]:
    yield "case", "contender", "us", "share"
    for case in TABLE:
        times = measure(case, like, with_cudnn=like.is_cuda and not (case.kv_dtype or case.uneven))
        yield from ((str(case), name, *figures(case, micros)) for name, micros in times.items())


def sweep_rows(like: Tensor, plot: str) -> list[Sequence[str]]:
    rows = [
        (key, str(value), name, *figures(case, micros))
        for key, cases in SWEEPS.items()
        for value, case in cases.items()
        for name, micros in measure(case, like).items()
    ]
    with canvas.style():
        figure = canvas.titled("One-token attention over pages", f"{SWEPT}, in pages of {SWEPT.page_size}", 6)
        grid = figure.subplots(
            2, len(SWEEPS), sharey="row", sharex="col", gridspec_kw={"top": 0.85, "left": 0.08, "right": 0.98}
        )
        for (times, shares), (key, cases) in zip(grid.T, SWEEPS.items(), strict=True):
            for impl, colour in zip(IMPLS, canvas.LINE_COLOURS, strict=False):
                own = [row for row in rows if row[0] == key and row[2] == impl]
                for axes, column in ((times, 3), (shares, 4)):
                    axes.plot(
                        list(map(str, cases)), [float(row[column]) for row in own], "o-", color=colour, label=impl
                    )
            shares.set_xlabel(key)
        for axes, label in zip(grid[:, 0], ("µs", "Share of the bandwidth"), strict=True):
            axes.set(ylabel=label, ylim=(0, None))
        grid[0, -1].legend()
        figure.savefig(plot)
    return [("key", "value", "contender", "us", "share"), *rows]


def main() -> None:
    like, plot = sweep_arguments(__doc__)
    csv.writer(sys.stdout).writerows(sweep_rows(like, plot) if plot else table_rows(like))


if __name__ == "__main__":
    main()
