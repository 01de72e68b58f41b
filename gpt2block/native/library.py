"""Calls into a built library: its functions take one struct and return a cudaError_t."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt2block.native import nvcc

ERRORS = Path(__file__).with_name("errors.cu")
ALIGNMENT = 16  # bytes: what vector loads and TMA need


class LaunchError(RuntimeError):
    """A CUDA stage returned an error."""


def defines(dtype: str, matmul: str, params: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """The macros that select a library's types and set its tunables: `block_n=128` becomes BLOCK_N."""
    tunables = (f"{name.upper()}={int(v) if isinstance(v, bool) else v}" for name, v in sorted((params or {}).items()))
    return (f"GPT2_DTYPE=GPT2_{dtype.upper()}", f"GPT2_MATMUL=GPT2_{matmul.upper()}", *tunables)


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if it is strided or misaligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Entry:
    """One function of a library, with its optional workspace and repacking companions."""

    def __init__(self, units: Sequence[nvcc.Unit], name: str) -> None:
        self.library = library = ctypes.CDLL(str(nvcc.build([*units, nvcc.Unit(ERRORS, units[0].arch)])))

        def find(symbol: str, returns: Any) -> Any:
            function = getattr(library, symbol, None)
            if function:
                function.restype = returns
            return function

        self.name = name
        self._run, self._pack = find(name, ctypes.c_int), find(f"{name}_pack", ctypes.c_int)
        self._workspace_bytes = find(f"{name}_workspace_bytes", ctypes.c_size_t)
        self._packed_bytes = find(f"{name}_packed_bytes", ctypes.c_size_t)
        self._describe = find("gpt2block_describe_error", ctypes.c_char_p)
        declares = find(f"{name}_takes_bounds", ctypes.c_int)
        self.takes_bounds = bool(declares and declares())
        if not self._run:
            raise nvcc.BuildError(f'{units[0].source.name} does not define extern "C" int {name}(...).')

    def pack(self, args: Any, device: torch.device) -> Tensor | None:
        """The repacked weights, if the function wants any."""
        if not self._pack:
            return None
        call, pointer = args.call, ctypes.byref(args)
        call.size, call.stream = ctypes.sizeof(args), torch._C._cuda_getCurrentRawStream(device.index)
        packed = torch.empty(self._packed_bytes(pointer), dtype=torch.uint8, device=device)
        call.packed = packed.data_ptr()
        self._check(self._pack(pointer))
        return packed

    def __call__(self, args: Any, device: torch.device, packed: Tensor | None) -> None:
        """Launches on the current stream, repacking first if that has not been done."""
        if packed is None and self._pack:
            packed = self.pack(args, device)
        call = args.call
        call.stream = stream = torch._C._cuda_getCurrentRawStream(device.index)
        call.packed = None if packed is None else packed.data_ptr()
        if not (workspace_bytes := self.workspace_bytes(args)):
            return self._check(self._run(ctypes.byref(args)))
        # From PyTorch's allocator, which orders any reuse after this launch, but without the cost of making a tensor.
        call.workspace = workspace = torch._C._cuda_cudaCachingAllocator_raw_alloc(workspace_bytes, stream)
        try:
            self._check(self._run(ctypes.byref(args)))
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(workspace)

    def workspace_bytes(self, args: Any) -> int:
        args.call.size = ctypes.sizeof(args)
        return self._workspace_bytes(ctypes.byref(args)) if self._workspace_bytes else 0

    def error(self, status: int) -> LaunchError:
        return LaunchError(f"The CUDA {self.name} stage failed: {self._describe(status).decode()}.")

    def _check(self, status: int) -> None:
        if status:
            raise self.error(status)
