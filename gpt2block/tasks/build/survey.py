"""Works out which kernels a choice of implementations has for a card, and compiles them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gpt2block.core import registry
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import BLOCK, STAGES, STEPS, first_step
from gpt2block.core.fusions import keys_in_use
from gpt2block.core.impl import CudaUnit, Impl
from gpt2block.core.kv_cache import KVCache, allocate_cache
from gpt2block.core.paged_cache import PagedCache
from gpt2block.core.planner import owner, split_heads
from gpt2block.core.precision import FP8
from gpt2block.core.spec import AttentionMetadata, ForwardContext, Spec
from gpt2block.native import nvcc, sass
from gpt2block.native.tools import ToolError
from gpt2block.native.triton_launch import cross_compile, launch, meta_tensor
from gpt2block.results.job import Case
from gpt2block.tasks.build import BuildReport, KernelRow
from gpt2block.user_kernels.files import Choice
from gpt2block.user_kernels.load import load

OLDEST_TRITON = 80  # before it, PyTorch writes the cache


@dataclass(frozen=True)
class Part:
    """The kernels that one implementation has for one stage or fusion."""

    impl: Impl
    stage: str
    units: Sequence[CudaUnit]
    triton: Sequence[Any]


def survey(impl: Choice | None, swaps: Mapping[str, Choice], spec: Spec, case: Case) -> BuildReport:
    """`impl` with its swaps, or every implementation if it is None."""
    context = ForwardContext(case.batch, case.seq)
    if case.context:
        cache = allocate_cache(case.cache_format, meta_tensor(spec), case.batch, case.context + case.seq, spec)
        context = context._replace(metadata=AttentionMetadata(cache))
    impls: Sequence[Choice] = registry.names() if impl is None else [impl]
    parts: dict[tuple[str, str], Part] = {}
    not_covered: dict[str, dict[str, str]] = defaultdict(dict)
    keys = keys_in_use(swaps)
    for choice, stage in dict.fromkeys((swaps.get(key, choice), key) for choice in impls for key in keys):
        try:
            for part in parts_of(load(choice), stage, spec, context, cut=bool(swaps)):
                parts.setdefault((part.impl.name, stage), part)
        except Unsupported as reason:
            not_covered[str(choice)][stage] = str(reason)
    rows = rows_of(list(parts.values()))
    files = {BLOCK if part.impl.whole_block else part.stage: part for part in parts.values() if part.impl.from_file}
    listings = {
        key: found
        for key, part in files.items()
        if (found := list(listings_of(part, spec.family.signature(key).function)))
    }
    return BuildReport(spec=spec, rows=rows, not_covered=dict(not_covered), listings=listings)


def parts_of(impl: Impl, stage: str, spec: Spec, context: ForwardContext, cut: bool) -> Iterator[Part]:
    """A fusing implementation's fallback counts too: for a stage that it lacks, or if a swap may `cut` its fusions."""
    impl = owner(impl, stage, spec)
    function = impl.functions.get(spec.family.signatures[stage].function)
    cache = context.metadata.cache if context.metadata and first_step(stage) == "attention" else None
    if cache and impl.whole_block:
        raise Unsupported(f"{impl.name} runs the whole block, which is given no cache. Build it with context=0.")
    if cache and function and not function.takes_lengths:
        raise Unsupported(
            f"{impl.name} takes no sequence lengths. Add the keywords start and length, or use context=0."
        )
    units = impl.cuda_units(stage, spec)
    if isinstance(cache, PagedCache):
        units = [*units, *impl.paged_units(spec, FP8.name if cache.scales else None)]
    triton = impl.triton_kernels(stage, spec, context)
    if cache and (units or triton) and (spec.arch or 0) >= OLDEST_TRITON and not appends_itself(impl, stage, spec):
        triton = [*cache_write(cache, spec, context), *triton]
    yield Part(impl, stage, units, triton)
    if impl.fallback and not function and (cut or not (units or triton)):
        yield from parts_of(impl.fallback, stage, spec, context, cut)


def appends_itself(impl: Impl, stage: str, spec: Spec) -> bool:
    if function := impl.functions.get(spec.family.signatures[stage].function):
        return function.with_cache is not None
    return impl.fallback is not None and appends_itself(impl.fallback, stage, spec)


def cache_write(cache: KVCache, spec: Spec, context: ForwardContext) -> list[Any]:
    qkv = meta_tensor(spec, context.batch * context.seq, spec.qkv_width)
    _, k, v = split_heads(qkv, context.batch, context.seq, spec)
    with cross_compile(spec) as kernels:
        cache.append(k, v, launch)
    return kernels


def rows_of(parts: list[Part]) -> tuple[KernelRow, ...]:
    """One row for each kernel of an implementation, however many of its stages launch it."""
    units = list(dict.fromkeys(unit for part in parts for unit in part.units))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        in_unit = dict(zip(units, pool.map(sass.cuda_kernels, nvcc.compile_all(units)), strict=True))
        in_triton = [pool.map(sass.triton_kernel, part.triton) for part in parts]
    stages: dict[tuple[str, sass.CompiledKernel], dict[str, None]] = defaultdict(dict)
    for part, triton in zip(parts, in_triton, strict=True):
        for kernel in (*(kernel for unit in part.units for kernel in in_unit[unit]), *triton):
            served = part.impl.kernel_stages.get(kernel.name.partition("<")[0], [part.stage])
            stages[part.impl.name, kernel] |= dict.fromkeys(served)
    rows = [KernelRow(impl, tuple(used_by), kernel) for (impl, kernel), used_by in stages.items()]
    return tuple(sorted(rows, key=lambda row: (row.impl, row.stages == STAGES, STEPS.index(first_step(row.stages[0])))))


def listings_of(part: Part, function: str) -> Iterator[sass.Listing]:
    for compiled in nvcc.compile_all(part.units[:1]):
        if not sass.exports(compiled, function):
            raise ToolError(f'{part.impl.name} does not define extern "C" int {function}(...).')
        yield from sass.listings(compiled) if sass.cuda_kernels(compiled) else ()
    for compiled in part.triton:
        with sass.cubin_of(compiled) as cubin:
            yield from sass.listings(cubin)
