"""Named ranges around stages, for profilers. Where none is listening, a function is handed back as it came."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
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


class RangeSwitch(threading.local):
    """Ranges that follow one another, for code that can only be told apart at points inside it."""

    def __init__(self, open_range: OpenRange) -> None:
        self._open_range = open_range
        self._current = ExitStack()

    def to(self, *stages: str) -> None:
        self.close()
        self._current.enter_context(self._open_range(joined(stages)))

    def close(self) -> None:
        self._current.close()


def annotated(span: Span, spec: Spec) -> Span:
    if not spec.open_range:
        return span
    return replace(
        span,
        run=in_range(span.stages, span.run, spec),
        plain_call=span.plain_call and in_range(span.stages, span.plain_call, spec),
        parts=tuple(annotated(part, spec) for part in span.parts),
    )
