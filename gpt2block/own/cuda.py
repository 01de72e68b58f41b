"""A user's `.cu` file: its `extern "C"` stages or its `block`."""

import functools
import re
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt2block.contract import STAGES, Span, Spec, Unsupported, Weights
from gpt2block.native import abi, nvcc
from gpt2block.native.library import ERRORS, Entry, defines, dense
from gpt2block.native.stages import NativeStages, Source
from gpt2block.own import whole
from gpt2block.own.files import BLOCK, KernelFile

TESTED_MACRO = re.compile(rb"(?:#\s*ifn?def\s+|\bdefined\s*\(?\s*)([A-Z][A-Z0-9_]*)\b")
WEIGHTS = " ".join(
    f"{layer}_{kind}" for layer in ("ln_1", "qkv", "proj", "ln_2", "fc", "out") for kind in ("weight", "bias")
)


class WholeBlockArgs(Structure):
    """As in `include/gpt2block_whole.h`."""

    _fields_ = (
        abi.fields(abi.Call, "call")
        + abi.fields(c_void_p, f"{WEIGHTS} x out")
        + abi.fields(c_int64, "batch seq width heads inner")
        + abi.fields(c_int32, "causal")
        + abi.fields(c_float, "eps scale")
    )


def hooks(file: KernelFile) -> dict[str, Any]:
    known = tunables(file.path)
    stages = NativeStages(**dict.fromkeys(STAGES, Source([file.path], known)))
    entry = functools.cache(lambda unit: Entry([unit], BLOCK))

    def check(stage: str, spec: Spec) -> None:
        if spec.arch is None:
            raise Unsupported(f"{file} needs an NVIDIA GPU, and this is a CPU. task=build gpu=h100 compiles it here.")
        key = BLOCK if file.whole else stage
        for name in spec.params.get(key, {}):
            if name not in known:
                offer = f"It has {', '.join(known)}." if known else "It has none."
                raise ValueError(
                    f"params.{key}.{name} is not a tunable of {file}. {offer} "
                    f"To add it, put its default between `#ifndef {name.upper()}` and `#endif`."
                )

    def units(stage: str, spec: Spec) -> list[nvcc.Unit]:
        """With the unit that every library links, so that no compiling is left for the first call."""
        assert spec.arch is not None
        macros = defines(spec.dtype, spec.matmul, spec.params.get(BLOCK))
        own = [nvcc.Unit(file.path, spec.arch, macros)] if file.whole else stages.units(stage, spec)
        return [*own, nvcc.Unit(ERRORS, spec.arch)]

    def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span:
        whole.require_alone(file, steps, spec)
        function = entry(units(BLOCK, spec)[0])
        tensors = [dense(tensor) for tensor in whole.named_weights(weights).values()]

        def arguments(x: int | None, out: int | None, batch: int, seq: int) -> WholeBlockArgs:
            sizes = batch, seq, spec.width, spec.heads, spec.inner
            pointers = (tensor.data_ptr() for tensor in tensors)
            return WholeBlockArgs(abi.Call(), *pointers, x, out, *sizes, spec.causal, spec.eps, spec.scale)

        packed = function.pack(arguments(None, None, 0, 0), tensors[0].device)

        def forward(x: Tensor) -> Tensor:
            x = dense(x)
            out = torch.empty_like(x)
            function(arguments(x.data_ptr(), out.data_ptr(), *x.shape[:2]), x.device, packed)
            return out

        return whole.span(file, forward)

    names = [name for stage in STAGES for name in (stage, f"pack_{stage}") if hasattr(stages, name)]
    functions = {"fuse": fuse} if file.whole else {name: getattr(stages, name) for name in names}
    return {"check": check, "units": units, **functions}


def tunables(source: Path) -> list[str]:
    """The macros that the file and the headers beside it test for. A plain `#define` would override a setting."""
    text = b"\n".join(path.read_bytes() for path in nvcc.dependencies(source) if path.parent == source.parent)
    guards = re.findall(rb"#\s*ifndef\s+(\w+)\s+#\s*define\s+\1[ \t\r]*$", text, re.MULTILINE)
    return sorted({name.decode().lower() for name in TESTED_MACRO.findall(text) if name not in guards})
