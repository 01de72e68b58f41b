"""Runs one launch in Triton's interpreter, and leaves the process able to compile.

Triton's own switch, TRITON_INTERPRET, acts when a function is decorated, so it must be set before the first import and
then holds for good. This does the same for the length of a launch, with or without the switch. Like the interpreter
itself, it patches `triton.language` meanwhile, so no other thread may use Triton during the launch.
"""

import functools
import linecache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from gpt2block.core import fp8
from gpt2block.native import triton_libdevice
from gpt2block.native.triton_patching import replaced

NO_LIBDEVICE = "In Triton's interpreter, most of libdevice's functions return None. Use those of tl, or a GPU."
_patch_tensor = interpreter._patch_lang_tensor
_convert_float = interpreter._convert_float


def interpret(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    with (
        replaced(triton.JITFunction, "__call__", _call),
        replaced(interpreter.InterpretedFunction, "__call__", _call),
        replaced(interpreter, "_patch_lang_tensor", _patch_tensor_and_index),
        replaced(interpreter, "_convert_float", _convert_float_or_fp8),
        triton_libdevice.in_modules(),
        triton_libdevice.in_globals(kernel.fn.__globals__),
        np.errstate(all="ignore"),  # a GPU overflows to infinity without a warning, and the kernels count on it
    ):
        # Library functions such as `tl.sum` reach the builtins through `triton.language.core`, which a launch leaves
        # unpatched.
        library = interpreter._patch_lang(tl.sum.fn)
        try:
            function = interpreter.InterpretedFunction(kernel.fn)
            interpreter.GridExecutor(function.rewrite(), function.arg_names, grid)(*args, **keywords)
        except InterpreterError as error:
            if "None" in str(error) and "libdevice" in "".join(linecache.getlines(kernel.fn.__code__.co_filename)):
                error.add_note(NO_LIBDEVICE)
            raise
        finally:
            library.restore()


def _call(function: Any, *args: Any, **keywords: Any) -> Any:
    with triton_libdevice.in_globals(function.fn.__globals__):
        return _rewritten(function.fn)(*args, **keywords)


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _patch_tensor_and_index(tensor: Any, scope: Any) -> None:
    """Triton 3.6 reads a loop bound with `int(array)`, which NumPy 2.4 refuses for an array of shape (1,)."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _convert_float_or_fp8(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    """Gives the result's bits. The interpreter's own e4m3 loses NaN, and the carry when it rounds up."""
    types = {tl.float8e4nv: fp8.CODE, tl.float16: torch.float16, tl.float32: torch.float32}
    if tl.float8e4nv not in (source, target) or not {source, target} <= set(types):
        return _convert_float(values, source, target, rounding)
    tensor = torch.from_numpy(values.flatten().view(np.uint8)).view(types[source]).float()
    converted = tensor.clamp(-fp8.LARGEST_CODE, fp8.LARGEST_CODE).to(types[target])  # a GPU saturates
    return converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(values.shape)
