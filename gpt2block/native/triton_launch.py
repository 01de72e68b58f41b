"""One way to launch a Triton kernel, with three outcomes that follow the tensors' device.

On a GPU the kernel runs. On a CPU it runs in Triton's interpreter. Inside `cross_compile`, on tensors of the `meta`
device, it is only compiled, for a card that need not be there, with the arguments of the real launch.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from gpt2block.core.arch import find_arch
from gpt2block.core.family import FUSIONS, first_step
from gpt2block.core.impl import StageFunction
from gpt2block.core.planner import bind
from gpt2block.core.precision import torch_dtype
from gpt2block.core.spec import ForwardContext, SpanFn, Spec, Weights


class Card(NamedTuple):
    arch: int  # compute capability as in sm_90; 0 in the interpreter
    sms: int

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90


INTERPRETER = Card(0, 3)  # few enough that a persistent program loops, even over a small test's tiles
_compiling: ContextVar[tuple[Card, list[Any]]] = ContextVar("compiling")


def card_of(device: torch.device) -> Card:
    if device.type == "cuda":
        return installed_card(device)
    return _compiling.get()[0] if device.type == "meta" else INTERPRETER


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    """`kernel[grid](*args, **keywords)`, wherever the tensors are."""
    if device.type == "cuda":
        kernel[grid](*args, **keywords)
    elif device.type == "meta":
        card, kernels = _compiling.get()
        compiled = _compile(kernel, card.arch, args, keywords)
        if all(compiled.hash != known.hash for known in kernels):
            kernels.append(compiled)
    else:
        from gpt2block.native.triton_interpreter import interpret  # imports NumPy, which a GPU does not need

        interpret(kernel, grid, args, keywords)


def describe(tensor: Tensor, tile: tuple[int, ...], tma: bool) -> Any:
    """How a kernel is handed `tensor`: as a TMA descriptor that moves one tile at a time, or as a pointer."""
    return TensorDescriptor.from_tensor(tensor, list(tile)) if tma else tensor


@contextmanager
def cross_compile(spec: Spec) -> Iterator[list[Any]]:
    """Yields a list that collects the compiled form of every launch on `meta` tensors."""
    assert spec.arch is not None
    kernels: list[Any] = []
    token = _compiling.set((Card(spec.arch, find_arch(spec.arch).sms), kernels))
    try:
        yield kernels
    finally:
        _compiling.reset(token)


def compile_stage(key: str, function: StageFunction, spec: Spec, context: ForwardContext) -> list[Any]:
    """The kernels of the function for a stage or a fusion."""
    step = first_step(key)
    name = key if key in FUSIONS else step
    return compile_span(step, lambda weights: bind(name, function, weights, spec), spec, context)


def compile_span(step: str, prepare: Callable[[Weights], SpanFn], spec: Spec, context: ForwardContext) -> list[Any]:
    """The kernels of the span that `prepare` builds, and that starts at `step`."""
    rows = context.batch * context.seq
    residual = meta_tensor(spec, rows, spec.width)
    features = spec.family.input_features(step, spec)
    value = residual if features == spec.width else meta_tensor(spec, rows, features)
    with cross_compile(spec) as kernels:
        prepare(meta_weights(spec))(value, residual, context)
    return kernels


def meta_tensor(spec: Spec, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch_dtype(spec.dtype), device="meta")


def meta_weights(spec: Spec) -> Weights:
    """A block's parameters with shapes and types, and no data."""
    return Weights.made_up(spec, lambda shape, dtype: torch.empty(shape, dtype=torch_dtype(dtype), device="meta"))


@functools.cache
def installed_card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count)


def _compile(kernel: Any, arch: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Specialises with the launcher's own code, so that constants and alignments are those of a real launch."""
    if not isinstance(kernel, triton.JITFunction):
        raise RuntimeError("Triton cannot compile kernels that were imported under TRITON_INTERPRET=1. Unset it.")
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **keywords)
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
