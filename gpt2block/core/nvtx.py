"""Named ranges around stages, for profilers. Where none is listening, a function is handed back as it came."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import ParamSpec, TypeVar

import torch

from gpt2block.core.family import joined
from gpt2block.core.spec import OpenRange, Span, Spec

P = ParamSpec("P")
R = TypeVar("R")

NVTX_LISTENER = "NVTX_INJECTION64_PATH"  # how a tool asks NVTX to load it


def if_listening() -> OpenRange | None:
    if not os.environ.get(NVTX_LISTENER):
        return None
    import nvtx

    return nvtx.annotate


def in_range(stages: Iterable[str], function: Callable[P, R], spec: Spec) -> Callable[P, R]:
    """`function` in a range named after its stages, as in `layernorm+qkv`. A kernel belongs to the innermost one."""
    if not (open_range := spec.open_range):
        return function
    name = joined(stages)

    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # Dynamo cannot trace a range, and would break the graph at it
            return function(*args, **kwargs)
        with open_range(name):
            return function(*args, **kwargs)

    return marked


def annotated(span: Span, spec: Spec) -> Span:
    if not spec.open_range:
        return span
    return replace(
        span,
        run=in_range(span.stages, span.run, spec),
        plain_call=span.plain_call and in_range(span.stages, span.plain_call, spec),
        parts=tuple(annotated(part, spec) for part in span.parts),
    )
