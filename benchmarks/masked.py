"""Measures what padding and a KV cache cost `fused` on this machine's card, with GPT-2 124M's sizes in bf16.

    python benchmarks/masked.py > masked.csv
    python benchmarks/masked.py --decode > decode.csv    one token a row, at GPT-2's four widths, under each `launch`

A block's time is that of all the model's blocks in one CUDA graph, divided by their number, so its weights and cache
come from device memory. A patched model's is the wall time of one forward pass. A wrong output ends the run.
"""

import argparse
import copy
import csv
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gpt2block
from gpt2block.core.block import Block
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import LAUNCHES
from gpt2block.models.checkpoints.locate import random_model
from gpt2block.models.patching.kernels import FALLING_BACK
from gpt2block.models.whole_model import HFModel, load_model
from gpt2block.timing.timers import BLOCKS, GraphTimer, HostTimer, interleave
from gpt2block.verify import tolerance

IMPL = "fused"
BF16 = find_precision("bf16", None)


@dataclass(frozen=True)
class Case:
    batch: int
    seq: int
    padded: bool = False  # the first position of the first row, which leaves the kernels nothing to skip
    past: int = 0
    capacity: int = 0  # of the cache, if there is one

    @property
    def unmasked(self) -> "Case | None":
        return None if self.past else Case(self.batch, self.seq)

    def valid(self, device: torch.device) -> Tensor:
        valid = torch.ones(self.batch, self.seq, dtype=torch.bool, device=device)
        valid[0, 0] = not self.padded
        return valid


@dataclass(frozen=True)
class Contender:
    timer: HostTimer
    check: Callable[[], None]  # of the last timed run


PADDED = Case(batch=8, seq=1024, padded=True)
BLOCK_CASES = {
    "A block, 8 × 1024, one position padded": PADDED,
    "A block, a 1024-token prompt into a cache of 2048": Case(batch=1, seq=1024, capacity=2048),
    "A block, 128 tokens behind 896": Case(batch=1, seq=128, past=896, capacity=1024),
    "A block, 4 tokens behind 1000": Case(batch=1, seq=4, past=1000, capacity=1024),
}
DECODE_WIDTHS = 768, 1024, 1280, 1600
DECODE_CASES = [
    Case(batch=batch, seq=1, past=past, capacity=past + 1)
    for batch, past in ((1, 127), (1, 1023), (8, 1023), (32, 1023), (64, 127))
]


def require_right(what: str, got: Tensor, exact: Tensor, stock: Tensor, allowed: tolerance.Tolerance) -> None:
    """Each is `(tokens, features)`. `stock` is PyTorch's result in bf16, whose error sets the unit."""
    check = tolerance.compare(got, tolerance.answer(exact[None], stock[None], None, BF16), allowed, what)
    if check.share > 1:
        sys.exit(f"No figure, since {tolerance.explain(check)}.")


def block_arguments(case: Case, x: Tensor, heads: int) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if case.padded:
        arguments["start"] = (~case.valid(x.device)).sum(1, dtype=torch.int32)
    if case.capacity:
        shape = case.batch, heads, case.capacity, x.shape[2] // heads
        arguments["kv"] = x.new_empty(shape).normal_(), x.new_empty(shape).normal_()
        arguments["past"] = x.new_full((case.batch,), case.past, dtype=torch.int32)
    return arguments


def in_eager(block: Block, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    """On a copy of the cache, in the block's type."""
    dtype = block.plan.dtype
    kv = tuple(tensor.to(dtype, copy=True) for tensor in arguments.get("kv", ()))
    return block(x.to(dtype), **arguments | {"kv": kv or None})


def block_contender(case: Case, ours: Sequence[Block], exact: HFModel, stock: HFModel) -> Contender:
    x = torch.randn(case.batch, case.seq, stock.config.n_embd, device=stock.device, dtype=stock.dtype)
    calls = [(block, block_arguments(case, x, stock.config.n_head)) for block in ours]
    outputs: list[Tensor] = []

    def run() -> None:
        outputs[:] = [block(x, **arguments) for block, arguments in calls]

    def check() -> None:
        valid = case.valid(x.device)
        for layer, (got, (_, arguments)) in enumerate(zip(outputs, calls, strict=True)):
            eager = (gpt2block.from_hf(model.transformer.h[layer], impl="eager") for model in (exact, stock))
            wanted, rounded = (in_eager(block, x, arguments)[valid] for block in eager)
            require_right(f"block {layer} of {case}", got[valid], wanted, rounded, tolerance.PROBE)

    return Contender((GraphTimer if x.is_cuda else HostTimer)(run, len(calls), x.device), check)


def model_contender(case: Case, use_cache: bool, ours: HFModel, exact: HFModel, stock: HFModel) -> Contender:
    ids = torch.randint(stock.config.vocab_size, (case.batch, case.seq), device=stock.device)
    valid = case.valid(stock.device)
    mask = valid.long() if case.padded else None
    outputs: list[Tensor] = []

    def run() -> None:
        outputs[:] = [ours(ids, attention_mask=mask, use_cache=use_cache)[0]]

    def check() -> None:
        wanted, rounded = (model(ids, attention_mask=mask, use_cache=False)[0][valid] for model in (exact, stock))
        require_right(f"{type(ours).__name__} on {case}", outputs[0][valid], wanted, rounded, tolerance.ACTIVATIONS)

    return Contender(HostTimer(run, 1, stock.device, renew=run), check)  # an untimed call wakes the host and the card


def micros(contenders: Sequence[Contender]) -> list[float]:
    interleave([(None, contender.timer) for contender in contenders], BLOCKS, on_turn=lambda owner: None)
    for contender in contenders:
        contender.check()
    return [contender.timer.median_us for contender in contenders]


def row(name: str, us: float, unmasked_us: float | None) -> tuple[str, ...]:
    beside = ("", "") if unmasked_us is None else (f"{unmasked_us:.2f}", f"{us / unmasked_us:.2f}")
    return name, f"{us:.2f}", *beside


def block_rows(exact: HFModel, stock: HFModel) -> Iterator[tuple[str, ...]]:
    blocks = [gpt2block.from_hf(source, impl=IMPL) for source in stock.transformer.h]
    cases = [*BLOCK_CASES.values(), *(case.unmasked for case in BLOCK_CASES.values() if case.unmasked)]
    times = dict(zip(cases, micros([block_contender(case, blocks, exact, stock) for case in cases]), strict=True))
    for name, case in BLOCK_CASES.items():
        yield row(name, times[case], times[case.unmasked] if case.unmasked else None)


def model_rows(exact: HFModel, stock: HFModel) -> Iterator[tuple[str, ...]]:
    whole = gpt2block.patch(copy.deepcopy(stock), impl=IMPL), exact, stock
    cases = PADDED, Case(PADDED.batch, PADDED.seq)
    for models in ([model.transformer for model in whole], whole):
        for use_cache in (False, True):
            name = f"`{type(models[0]).__name__}`, 8 × 1024, one position padded, `use_cache={use_cache}`"
            yield row(name, *micros([model_contender(case, use_cache, *models) for case in cases]))


@torch.no_grad()
def report(stock: HFModel) -> None:
    exact = copy.deepcopy(stock).float()
    write = csv.writer(sys.stdout).writerow
    write(("call", "us", "unmasked_us", "ratio"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", FALLING_BACK)
        for rows in (block_rows, model_rows):
            for cells in rows(exact, stock):
                write(cells)
                sys.stdout.flush()


@torch.no_grad()
def report_decode() -> None:
    write = csv.writer(sys.stdout).writerow
    write(("width", "batch", "past", *LAUNCHES))
    for width in DECODE_WIDTHS:
        stock = random_gpt2(width)
        exact = copy.deepcopy(stock).float()
        models = [[gpt2block.from_hf(h, impl=IMPL, launch=launch) for h in stock.transformer.h] for launch in LAUNCHES]
        for case in DECODE_CASES:
            times = micros([block_contender(case, blocks, exact, stock) for blocks in models])
            write((width, case.batch, case.past, *(f"{us:.2f}" for us in times)))


def random_gpt2(width: int) -> HFModel:
    return load_model(random_model(width, None), torch.Generator("cuda").manual_seed(0)).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decode", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    torch.manual_seed(0)
    if options.decode:
        report_decode()
    else:
        report(random_gpt2(768))


if __name__ == "__main__":
    main()
