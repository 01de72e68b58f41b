"""fp16 GEMMs on a CPU, at nearly fp32's speed. PyTorch's own are far slower where the CPU has no fp16 unit."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class AccumulateInFp32(TorchFunctionMode):
    """The same arithmetic: operands and result are rounded to fp16, and the accumulators are fp32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.addmm, torch.matmul, F.linear) or kwargs:
            return func(*args, **kwargs or {})
        with torch.autocast("cpu", enabled=False):
            return func(*(None if tensor is None else tensor.half().float() for tensor in args)).half()


def fp16_gemms(device: torch.device, wanted: bool) -> AbstractContextManager[Any]:
    """Around code whose GEMMs are all in fp16, if `wanted`."""
    applies = wanted and device.type == "cpu" and not torch.compiler.is_compiling()
    return AccumulateInFp32() if applies else nullcontext()
