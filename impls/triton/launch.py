"""One way to launch a kernel, with three outcomes that follow the tensors' device.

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

from gpt2block.contract import Run, Shape, Spec, Weights, torch_dtype
from gpt2block.native.library import ALIGNMENT
from gpt2block.native.library import dense as dense

USUAL_SMS = {80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 103: 148, 120: 170}  # A100, RTX 3090, RTX 4090, H100, ...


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
        return _installed_card(device)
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
        from gpt2block.impls.triton.interpreter import interpret  # imports NumPy, which a GPU does not need

        interpret(kernel, grid, args, keywords)


def suits_tma(*tensors: Tensor) -> bool:
    """TMA needs every row to be contiguous from an aligned address. Pointer loads take what it cannot."""
    for tensor in tensors:
        *outer, inner = tensor.stride()
        misaligned = any(stride == 0 or stride * tensor.element_size() % ALIGNMENT for stride in outer)
        if inner != 1 or misaligned or tensor.data_ptr() % ALIGNMENT:
            return False
    return True


def describe(tensor: Tensor, tile: tuple[int, ...], tma: bool) -> Any:
    """How a kernel is handed `tensor`: as a TMA descriptor that moves one tile at a time, or as a pointer."""
    return TensorDescriptor.from_tensor(tensor, list(tile)) if tma else tensor


@contextmanager
def cross_compile(spec: Spec) -> Iterator[list[Any]]:
    """Yields a list that collects the compiled form of every launch on `meta` tensors."""
    assert spec.arch is not None
    kernels: list[Any] = []
    token = _compiling.set((Card(spec.arch, USUAL_SMS.get(spec.arch, USUAL_SMS[80])), kernels))
    try:
        yield kernels
    finally:
        _compiling.reset(token)


def compile_run(step: str, prepare: Callable[[Weights], Run], spec: Spec, batch: int, seq: int) -> list[Any]:
    """The kernels of the piece of a block that `prepare` builds, and that starts at `step`."""
    weights = stand_in_weights(spec)
    residual = weights.ln_1[0].new_empty(batch * seq, spec.width)
    value = residual.new_empty(batch * seq, 3 * spec.width) if step == "attention" else residual
    with cross_compile(spec) as kernels:
        prepare(weights)(value, residual, Shape(batch, seq))
    return kernels


def stand_in_weights(spec: Spec) -> Weights:
    """A block's parameters with shapes and types, and no data."""

    def layer(*shape: int) -> tuple[Tensor, Tensor]:
        weight = torch.empty(shape, dtype=torch_dtype(spec.dtype), device="meta")
        return weight, weight.new_empty(shape[-1])

    width, inner = spec.width, spec.inner
    mlp = layer(width, inner) + layer(inner, width)
    return Weights(None, layer(width), layer(width, 3 * width), layer(width, width), layer(width), mlp)


@functools.cache
def _installed_card(device: torch.device) -> Card:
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
