"""Calls into a built library: its functions take one struct and return a cudaError_t."""

import ctypes
import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import Precision
from gpt2block.native import abi, nvcc, torch_private
from gpt2block.native.tools import ToolError

ERRORS = Path(__file__).with_name("errors.cu")
ALIGNMENT = 16  # bytes: what vector loads and TMA need

_opened: dict[Path, ctypes.CDLL | None] = {}  # None for a library that has been forgotten


class LaunchError(RuntimeError):
    """A CUDA stage returned an error."""


def defines(precision: Precision, params: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """The macros that select a library's types and set its tunables: `block_n=128` becomes BLOCK_N."""
    types = f"GPT2_DTYPE=GPT2_{precision.storage.name.upper()}", f"GPT2_MATMUL=GPT2_{precision.operand.name.upper()}"
    tunables = (f"{name.upper()}={int(v) if isinstance(v, bool) else v}" for name, v in sorted((params or {}).items()))
    return (*types, *tunables)


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if it is strided or misaligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def has_vector_strides(view: Tensor) -> bool:
    """Whether every row is contiguous from an aligned address, as vector loads and TMA need."""
    *outer, inner = view.stride()
    offsets = view.data_ptr() | math.gcd(*outer) * view.element_size()
    return inner == 1 and 0 not in outer and offsets % ALIGNMENT == 0


def with_vector_strides(view: Tensor) -> Tensor:
    return view if has_vector_strides(view) else view.clone(memory_format=torch.contiguous_format)


def heads_view(view: Tensor) -> abi.HeadsView:
    return abi.HeadsView(view.data_ptr(), *view.stride()[:3])


def pointers(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def open_library(path: Path) -> ctypes.CDLL:
    """The loader gives the same instance for the same file, so one that has been forgotten is opened from a copy."""
    if path not in _opened:
        _opened[path] = ctypes.CDLL(str(path))
    if not (library := _opened[path]):
        with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
            library = _opened[path] = ctypes.CDLL(shutil.copy(path, scratch))
    return library


def forget() -> None:
    """A function that is made from now on finds its library's static variables as they were at the start."""
    _opened.update(dict.fromkeys(_opened))


class CFunction:
    """One function of a library, with its optional workspace and repacking companions."""

    def __init__(self, units: Sequence[CudaUnit], name: str) -> None:
        self.name = name
        self.library = open_library(nvcc.build([*units, CudaUnit(ERRORS, units[0].arch)]))
        self._run = self._symbol(name, ctypes.c_int)
        if not self._run:
            raise ToolError(f'{units[0].source.name} does not define extern "C" int {name}(...).')
        self._pack = self._symbol(f"{name}_pack", ctypes.c_int)
        self._packed_bytes = self._symbol(f"{name}_packed_bytes", ctypes.c_size_t)
        self._workspace_bytes = self._symbol(f"{name}_workspace_bytes", ctypes.c_size_t)
        self._describe = self._symbol("gpt2block_describe_error", ctypes.c_char_p)
        declares = self._symbol(f"{name}_takes_bounds", ctypes.c_int)
        self.takes_lengths = bool(declares and declares())

    def pack(self, args: abi.Args, device: torch.device) -> Tensor | None:
        """The repacked weights, if the function wants any."""
        if not self._pack:
            return None
        args.call.size = ctypes.sizeof(args)
        args.call.stream = torch_private.current_stream(device.index)
        packed = torch.empty(self._packed_bytes(ctypes.byref(args)), dtype=torch.uint8, device=device)
        args.call.packed = packed.data_ptr()
        self.check(self._pack(ctypes.byref(args)))
        return packed

    def __call__(self, args: abi.Args, device: torch.device, packed: Tensor | None) -> None:
        """Launches on the current stream, repacking first if that has not been done."""
        if packed is None and self._pack:
            packed = self.pack(args, device)
        call = args.call
        call.stream = stream = torch_private.current_stream(device.index)
        call.packed = None if packed is None else packed.data_ptr()
        if not (workspace_bytes := self.workspace_bytes(args)):
            return self.check(self._run(ctypes.byref(args)))
        call.workspace = workspace = torch_private.allocate(workspace_bytes, stream)
        try:
            self.check(self._run(ctypes.byref(args)))
        finally:
            torch_private.free(workspace)

    def workspace_bytes(self, args: abi.Args) -> int:
        args.call.size = ctypes.sizeof(args)
        return self._workspace_bytes(ctypes.byref(args)) if self._workspace_bytes else 0

    def check(self, status: int) -> None:
        if status:
            raise LaunchError(f"The CUDA {self.name} stage failed: {self._describe(status).decode()}.")

    def _symbol(self, name: str, returns: Any) -> Any:
        if function := getattr(self.library, name, None):
            function.restype = returns
        return function
