"""Named ranges around stages, for profilers. Where none is listening, a function is handed back as it came."""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import torch

from gpt2block.contract import Span

Scope = Callable[[str], AbstractContextManager[Any]]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

NVTX_LISTENER = "NVTX_INJECTION64_PATH"  # how a tool asks NVTX to load it

redirected: Scope | None = None  # set by a process that traces in another way
tiles_traced = False  # set by one that wants the tiles inside a launch


def scope() -> Scope | None:
    """What opens a range in this process, or None if nobody would see it."""
    if redirected or not os.environ.get(NVTX_LISTENER):
        return redirected
    import nvtx

    annotate: Scope = nvtx.annotate
    return annotate


def within(stages: Iterable[str], function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """`function` in a range named after its stages, as in `layernorm+qkv`. A kernel belongs to the innermost one."""
    if not (opened := scope()):
        return function
    name = "+".join(dict.fromkeys(stages))

    @functools.wraps(function)  # a run's signature says whether it takes bounds
    def marked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if torch.compiler.is_compiling():  # Dynamo cannot trace a range, and would break the graph at it
            return function(*args, **kwargs)
        with opened(name):
            return function(*args, **kwargs)

    return marked


def annotated(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    if not scope():
        return spans
    return tuple(
        replace(
            span,
            run=within(span.stages, span.run),
            direct=span.direct and within(span.stages, span.direct),
            parts=annotated(span.parts),
        )
        for span in spans
    )
