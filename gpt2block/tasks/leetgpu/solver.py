"""Loads an entry into this process, as a function of tensors."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.tasks.leetgpu.request import Entry
from gpt2block.user_kernels.python import execute

Solve = Callable[[Tensor, Tensor, Tensor, int], object]
SIGNATURE = 'extern "C" void solve(const float* x, float* output, const float* weights, int seq_len)'


class Solver:
    """`solve` is called inside `with solver.turn()`."""

    def __init__(self, entry: Entry, interpreted: bool) -> None:
        self._interpreted, self._tf32 = interpreted, False
        self.last_error: Callable[[], bytes | None] = lambda: None
        with self.turn():
            self.solve = self._from_library(entry) if entry.language == "cuda" else from_source(entry)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """An entry that turns TF32 on keeps it, and does not pass it on to the next."""
        if self._tf32 != uses_tf32():
            torch.set_float32_matmul_precision("high" if self._tf32 else "highest")
        with interpreter() if self._interpreted else contextlib.nullcontext():
            yield
        self._tf32 = uses_tf32()

    def call(self, x: Tensor, output: Tensor, weights: Tensor) -> None:
        """From an idle device to an idle device, so the entry may use any stream."""
        wait = torch.cuda.synchronize if x.is_cuda else lambda: None
        wait()
        with self.turn():
            self.solve(x, output, weights, len(x))
        wait()

    def _from_library(self, entry: Entry) -> Solve:
        library = ctypes.CDLL(str(entry.file))
        if not hasattr(library, "solve"):
            raise UsageError(f"It does not define {SIGNATURE}.")
        function, self.last_error = library.solve, library.gpt2block_last_error
        function.argtypes, function.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int], None
        library.gpt2block_last_error.restype = ctypes.c_char_p
        return lambda x, output, weights, tokens: function(x.data_ptr(), output.data_ptr(), weights.data_ptr(), tokens)


def from_source(entry: Entry) -> Solve:
    solve: Solve | None = execute(entry.file, f"entry_{len(sys.modules)}").get("solve")
    if not callable(solve):
        raise UsageError("It does not define solve(x, output, weights, seq_len).")
    return solve


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def interpreter() -> contextlib.AbstractContextManager[None]:
    from gpt2block.native.triton_launch import redirected  # Triton is slow to import

    return redirected(torch.device("cpu"))
