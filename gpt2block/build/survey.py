"""Works out which kernels a choice of implementations has for a card, and compiles them.

An implementation names its kernels through two optional hooks, neither of which may need a GPU:

- `units(stage, spec)`: the `nvcc.Unit`s of its CUDA sources.
- `compiled_kernels(stage, spec, batch, seq)`: its Triton kernels, compiled.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from gpt2block import catalog
from gpt2block.build import listing
from gpt2block.build.binaries import cuda_kernels, exports, triton_kernel
from gpt2block.build.cached import cached_attention
from gpt2block.build.report import Kernel, Listing, Refusal, Report, Row
from gpt2block.contract import STAGES, Shape, Spec, Unsupported
from gpt2block.native import nvcc
from gpt2block.own.files import BLOCK, KernelFile
from gpt2block.plan import owner

WHOLE_BLOCK = "whole_block"  # the name of a kernel that runs every stage


@dataclass(frozen=True)
class Part:
    """The kernels that one module has for one stage."""

    impl: str
    stage: str
    units: list[nvcc.Unit]
    triton: list[Any]
    named: Mapping[str, tuple[str, ...]]  # stages by a kernel's bare name, where one source serves several


def survey(impl: str | None, swaps: Mapping[str, str], spec: Spec, shape: Shape, context: int = 0) -> Report:
    """`impl` with its swaps, or every implementation if it is None."""
    impls = catalog.names() if impl is None else [impl]
    choices = dict.fromkeys((swaps.get(stage, name), stage) for name in impls for stage in STAGES)
    parts: dict[tuple[str, str], Part] = {}
    refused: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, stage in choices:
        try:
            for part in parts_of(name, stage, spec, shape, context, cut=bool(swaps)):
                parts.setdefault((part.impl, stage), part)
        except Unsupported as reason:
            refused[name, str(reason)].append(stage)
    refusals = tuple(Refusal(name, tuple(stages), reason) for (name, reason), stages in refused.items())
    rows = rows_of(list(parts.values()))
    listings = dict.fromkeys(found for part in parts.values() for found in listings_of(part))
    return Report(spec, rows, refusals, tuple(listings))


def parts_of(name: str, stage: str, spec: Spec, shape: Shape, context: int, cut: bool) -> Iterator[Part]:
    """A fusing module's FALLBACK counts too, where it has no kernel for the stage or a swap may cut its fusions."""
    name = owner(name, stage, spec)
    module = catalog.load(name)
    if context and stage == "attention" and hasattr(module, "BOUNDED"):  # which takes no params
        yield from parts_of(module.BOUNDED, stage, replace(spec, params={}), shape, context, cut)
        return
    units = module.units(stage, spec) if hasattr(module, "units") else []
    try:
        if context and stage == "attention":
            triton = cached_attention(name, spec, shape, context)
        else:
            triton = module.compiled_kernels(stage, spec, *shape) if hasattr(module, "compiled_kernels") else []
    except Exception as error:  # Triton's passes raise many types, down to bare assertions
        if isinstance(error, ValueError) or isinstance(name, KernelFile):
            raise
        raise nvcc.BuildError(f"Triton could not compile {name}'s {stage}:\n{error}") from error
    yield Part(name, stage, units, triton, {WHOLE_BLOCK: STAGES, **getattr(module, "KERNELS", {})})
    if not hasattr(module, stage) and hasattr(module, "FALLBACK") and (cut or not (units or triton)):
        yield from parts_of(module.FALLBACK, stage, spec, shape, context, cut)


def rows_of(parts: list[Part]) -> tuple[Row, ...]:
    """One row for each kernel of an implementation, however many of its stages launch it."""
    units = list(dict.fromkeys(unit for part in parts for unit in part.units))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        in_unit = dict(zip(units, pool.map(cuda_kernels, nvcc.compile_all(units)), strict=True))
        in_triton = [pool.map(triton_kernel, part.triton) for part in parts]
    stages: dict[tuple[str, Kernel], dict[str, None]] = defaultdict(dict)
    for part, triton in zip(parts, in_triton, strict=True):
        for kernel in (*(kernel for unit in part.units for kernel in in_unit[unit]), *triton):
            stages[part.impl, kernel] |= dict.fromkeys(part.named.get(kernel.name.partition("<")[0], [part.stage]))
    rows = [Row(impl, tuple(used_by), kernel) for (impl, kernel), used_by in stages.items()]
    return tuple(sorted(rows, key=lambda row: (row.impl, row.stages == STAGES, STAGES.index(row.stages[0]))))


def listings_of(part: Part) -> Iterator[Listing]:
    if not isinstance(part.impl, KernelFile) or (part.impl.whole and part.stage != STAGES[0]):
        return
    key = BLOCK if part.impl.whole else part.stage
    for compiled in nvcc.compile_all(part.units[:1]):
        if not exports(compiled, key):
            raise nvcc.BuildError(f'{part.impl} does not define extern "C" int {key}(...).')
        yield from listing.of_binary(compiled, key) if cuda_kernels(compiled) else ()
    for compiled in part.triton:
        yield from listing.of_triton(compiled, key)
