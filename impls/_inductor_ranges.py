"""Stage ranges inside a compiled graph, for profilers. The graph and its kernels stay as they are.

Inductor's code hands GEMMs and attention to PyTorch's operators, in the block's order, so each of those calls has one
stage. Its own kernels run between them, and get the stages whose elementwise work lies there.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from gpt2block.core.nvtx import RangeSwitch
from gpt2block.core.spec import OpenRange
from gpt2block.native import torch_private

GEMM, ATTENTION, BATCHED = "g", "a", "b"
KINDS = {"mm": GEMM, "addmm": GEMM, "_addmm_activation": GEMM, "bmm": BATCHED}
CALLS = {"layernorm": "", "qkv": GEMM, "attention": f"{ATTENTION}|{BATCHED * 2}", "proj": GEMM, "mlp": GEMM * 2}

Ranges = list[tuple[str, ...]]  # before the first call, and then in and after each


def compile_options(stages: Sequence[str], open_range: OpenRange | None) -> dict[str, Any]:
    """For `torch.compile`. There are none unless a profiler listens."""
    if open_range is None:
        return {}

    def backend(graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        return with_ranges(torch_private.inductor(graph, inputs), stages, RangeSwitch(open_range))

    return {"backend": backend}


def with_ranges(compiled: Callable[..., Any], stages: Sequence[str], switch: RangeSwitch) -> Callable[..., Any]:
    """The first call only shows which operators the code calls."""
    ranges: Ranges | None = None

    def call(*arguments: Any) -> Any:
        nonlocal ranges
        watcher = Watcher(switch, iter(ranges or ()))
        try:
            watcher.next_range()
            with watcher:
                outputs = compiled(*arguments)
        finally:
            switch.close()
        if ranges is None:
            ranges = ranges_for(stages, watcher.calls)
        return outputs

    return call


class Watcher(TorchFunctionMode):
    def __init__(self, switch: RangeSwitch, ranges: Iterator[tuple[str, ...]]) -> None:
        super().__init__()
        self._switch = switch
        self._ranges = ranges
        self.calls = ""  # a letter for each

    def next_range(self) -> None:
        if stages := next(self._ranges, None):
            self._switch.to(*stages)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]  # without the overload
        kind = ATTENTION if "scaled_dot_product" in name else KINDS.get(name)
        if kind is None:
            return func(*args, **(kwargs or {}))
        self.calls += kind
        self.next_range()
        result = func(*args, **(kwargs or {}))
        self.next_range()
        return result


def ranges_for(stages: Sequence[str], calls: str) -> Ranges:
    """There are none unless the calls are those of the stages, which they are not if Inductor wrote a GEMM itself."""
    if not (found := re.fullmatch("".join(f"({CALLS[stage]})" for stage in stages), calls)):
        return []
    ranges: Ranges = [(stages[0],)]
    for stage, own in zip(stages, found.groups(), strict=True):
        if stage in ("layernorm", "attention") and stage not in ranges[-1]:  # attention may copy or scale first
            ranges[-1] += (stage,)
        ranges += [(stage,), (stage,)] * len(own)
    return ranges
