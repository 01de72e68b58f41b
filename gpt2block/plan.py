"""Turns a choice of implementation for each stage into the spans that run."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

from gpt2block import catalog
from gpt2block.contract import STAGE_OF, STAGES, STEPS, Bounds, Shape, Span, Spec, Unsupported, Weights
from gpt2block.native import nvcc
from gpt2block.own.files import BLOCK, KernelFile
from gpt2block.steps import bind

compile_once = functools.cache(nvcc.compile_all)  # or every block of a model would hash the same sources again


def plan(choices: Mapping[str, str], weights: Weights, spec: Spec) -> tuple[Span, ...]:
    """Covers the block from left to right, each time with the widest span that the chosen implementation has."""
    if spec.params.get(BLOCK) and not any(isinstance(name, KernelFile) and name.whole for name in choices.values()):
        raise ValueError("params.block tunes a file that runs the whole block, and there is none. Name a stage.")
    owners = {step: owner(choices[stage], stage, spec) for step, stage in STAGE_OF.items()}
    if spec.launch == "single" and not any(hasattr(catalog.load(name), "SINGLE_LAUNCH") for name in owners.values()):
        raise Unsupported("launch=single belongs to fused, which runs no stage here. Use impl=fused, or launch=auto.")
    build_together(owners, spec)
    spans: list[Span] = []
    left: tuple[str, ...] = STEPS
    while left:
        reach = tuple(takewhile(lambda step: owners[step] == owners[left[0]], left))  # noqa: B023
        spans.append(widest(owners[left[0]], reach, weights, spec))
        left = left[len(spans[-1].steps) :]
    return tuple(spans)


def build_together(owners: Mapping[str, str], spec: Spec) -> None:
    """Compiles the CUDA sources of all the stages in parallel, before each stage asks for its own."""
    modules = {STAGE_OF[step]: catalog.load(name) for step, name in owners.items()}
    compile_once(
        tuple(u for stage, module in modules.items() if hasattr(module, "units") for u in module.units(stage, spec))
    )


def owner(name: str, stage: str, spec: Spec) -> str:
    """The module that serves `name` for this stage and case. Raises Unsupported if none does."""
    module = catalog.load(name)
    if hasattr(module, "variant") and (sibling := module.variant(stage, spec)):
        return owner(sibling, stage, spec)
    if hasattr(module, "check"):
        module.check(stage, spec)
    return name


def widest(name: str, reach: tuple[str, ...], weights: Weights, spec: Spec) -> Span:
    """The widest span of `name` that starts at the first step of `reach` and stays inside it."""
    module, step = catalog.load(name), reach[0]
    stage = STAGE_OF[step]
    if hasattr(module, "fuse"):
        for count in range(len(reach), 0, -1):
            span: Span | None = module.fuse(reach[:count], weights, spec)
            if span:
                return span
    if hasattr(module, stage):
        pack = getattr(module, f"pack_{stage}", None)
        return Span((step,), name, bind(step, getattr(module, stage), weights, spec, pack))
    return widest(owner(module.FALLBACK, stage, spec), (step,), weights, spec)


def narrowest(spans: Iterable[Span]) -> tuple[Span, ...]:
    """The smallest pieces that can be timed and judged alone."""
    return tuple(part for span in spans for part in span.parts or (span,))


def serving(spans: Iterable[Span], shape: Shape, bounds: Bounds | None) -> tuple[Span, ...]:
    """The spans as they run one call: without parts that it bypasses, and under the names of what really runs."""

    def served(span: Span) -> Span:
        if bounds is None:
            return span
        if span.steps == ("attention",):
            return replace(span, name=getattr(catalog.load(span.name), "BOUNDED", span.name))
        bypassed = span.bypasses_parts and span.bypasses_parts(shape, bounds)
        return replace(span, parts=() if bypassed else tuple(map(served, span.parts)))

    return tuple(map(served, spans))


def ran_by(spans: Iterable[Span]) -> dict[str, str]:
    """What runs each stage. The two LayerNorms can differ, as in `fused+cuda`."""
    pieces = narrowest(spans)
    return {stage: "+".join(dict.fromkeys(span.name for span in pieces if stage in span.stages)) for stage in STAGES}
