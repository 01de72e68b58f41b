"""PyTorch takes its precision and its attention backend from process-wide flags. This sets them for one call."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2block.core.cpu_fp16 import fp16_gemms
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import stage_of
from gpt2block.core.impl import require_tunables
from gpt2block.core.precision import torch_dtype
from gpt2block.core.spec import Spec, Weights
from gpt2block.native import torch_private

# Fastest first. cuDNN turns down some cases, such as one token or fp32, and the next backend then takes them.
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def check(stage: str, spec: Spec) -> None:
    if spec.matmul == "tf32" and (spec.arch or 0) < 80:
        raise Unsupported(f"PyTorch has matmul=tf32 on GPUs from sm_80 up, and this is {spec.where}. Use matmul=fp32.")


def reject_params(steps: tuple[str, ...], spec: Spec) -> None:
    for stage in map(stage_of, steps):
        require_tunables(stage, spec.tunables(stage), ())


def operands(step: str, weights: Weights, spec: Spec) -> tuple[Tensor, ...]:
    """The step's weights in the type that its GEMMs take. They are copies only under `matmul=fp16`."""
    if stage_of(step) == "layernorm":
        return weights[step]
    return tuple(tensor.to(torch_dtype(spec.matmul)) for tensor in weights[step])


@functools.cache
def settle_default_backends(device: torch.device) -> None:
    """PyTorch puts cuDNN first when it first picks a backend. Inside `sdpa_kernel` that would override our order, and
    leaving would undo it for good, so that `eager` and the caller's own attention got slower for running after us."""
    nothing = torch.empty(1, 1, 8, 64, dtype=torch.float16, device=device)
    torch_private.choose_attention_backend(nothing, nothing, nothing)


def attention_backends(device: torch.device, first: str = "cudnn") -> AbstractContextManager[Any]:
    if device.type != "cuda":
        return nullcontext()
    if not torch.compiler.is_compiling():
        settle_default_backends(device)
    return sdpa_kernel([BACKENDS[first], *(b for name, b in BACKENDS.items() if name != first)], set_priority=True)


def tf32_flags(matmul: str) -> AbstractContextManager[None]:
    """Inside, fp32 GEMMs use TF32 if `matmul` is `tf32` and are exact if it is `fp32`, whatever the process set.

    A caller's `torch.compile` cannot trace the flags, and its graph runs under those of the process.
    """
    if matmul not in ("fp32", "tf32") or torch.compiler.is_compiling():
        return nullcontext()
    return fp32_precision("high" if matmul == "tf32" else "highest")


@contextmanager
def fp32_precision(level: str) -> Iterator[None]:
    # PyTorch has an overall flag and newer ones by backend, and raises where it finds that they disagree. Setting
    # the overall one sets them all, so all are put back.
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    by_backend = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # the process has set only the newer flags
        overall = "highest"
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, by_backend, strict=True):
            backend.fp32_precision = precision


def applies_matmul(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes plain PyTorch code multiply as its `matmul` keyword says. Its first argument has the storage type."""

    @functools.wraps(function)
    def call(x: Tensor, *args: Any, matmul: str | None = None, **keywords: Any) -> Tensor:
        if matmul is None or x.dtype != torch.float32:
            return function(x, *args, matmul=matmul, **keywords)
        with (
            tf32_flags(matmul),
            torch.autocast(x.device.type, torch.float16, matmul == "fp16", cache_enabled=False),
            fp16_gemms(x.device, matmul == "fp16"),
        ):
            return function(x, *args, matmul=matmul, **keywords).float()

    return call
