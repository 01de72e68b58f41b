"""A user's `.cu` file: its `extern "C"` stages and fusions, or its `block`."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import BLOCK, PAGED, STAGES
from gpt2block.core.impl import CudaUnit, Impl
from gpt2block.core.precision import PRECISIONS
from gpt2block.core.spec import Spec
from gpt2block.families import FAMILIES
from gpt2block.native import abi, nvcc
from gpt2block.native.fusions import NativeFusions
from gpt2block.native.library import ERRORS, CFunction, defines, dense, pointers
from gpt2block.native.named_args import NamedFunctions
from gpt2block.native.paged import paged_attention
from gpt2block.native.stages import NativeStages, StageSource
from gpt2block.user_kernels.block import Forward, whole_block
from gpt2block.user_kernels.files import KernelFile

TESTED_MACRO = re.compile(rb"(?:#\s*ifn?def\s+|\bdefined\s*\(?\s*)([A-Z][A-Z0-9_]*)\b")


def from_file(file: KernelFile) -> Impl:
    known = tunables(file.path)
    block_function = functools.cache(lambda unit: CFunction([unit], BLOCK))

    def check(stage: str, spec: Spec) -> None:
        if spec.arch is None:
            raise Unsupported(f"{file} needs an NVIDIA GPU, and this is a CPU. task=build gpu=h100 compiles it here.")
        key = BLOCK if file.whole_block else stage
        for name in spec.tunables(key):
            if name not in known:
                offer = f"It has {', '.join(known)}." if known else "It has none."
                raise UsageError(
                    f"params.{key}.{name} is not a tunable of {file}. {offer} "
                    f"To add it, put its default between `#ifndef {name.upper()}` and `#endif`."
                )

    def units(stage: str, spec: Spec) -> list[CudaUnit]:
        """With the unit that every library links, so that no compiling is left for the first call."""
        assert spec.arch is not None
        macros = defines(spec.precision, spec.tunables(BLOCK if file.whole_block else stage))
        return [CudaUnit(file.path, spec.arch, macros), CudaUnit(ERRORS, spec.arch)]

    def prepare(weights: dict[str, Tensor], spec: Spec) -> tuple[Forward, object]:
        if spec.family.c_args:
            return named.block(weights, spec)
        function = block_function(units(BLOCK, spec)[0])
        tensors = [dense(tensor) for tensor in weights.values()]
        settings = {name: getattr(spec, name) for name in ("width", "heads", "inner", "causal", "eps", "scale")}
        packed = function.pack(abi.WholeBlockArgs(abi.Call(), *pointers(tensors), **settings), tensors[0].device)

        def forward(x: Tensor) -> Tensor:
            x = dense(x)
            out = torch.empty_like(x)
            args = abi.WholeBlockArgs(abi.Call(), *pointers([*tensors, x, out]), *x.shape[:2], **settings)
            function(args, x.device, packed)
            return out

        return forward, (tensors, packed)

    named = NamedFunctions(file.path, units)
    impl = Impl(name=file.name, check=check, cuda_units=units, families=None, precisions=PRECISIONS, from_file=True)
    if file.whole_block:
        return replace(impl, fuse=functools.partial(whole_block, file.name, prepare), whole_block=True)
    source = StageSource([file.path], known)
    stages, fusions = NativeStages(dict.fromkeys(STAGES, source)), NativeFusions(source)
    functions = stages.functions() | fusions.functions()  # GPT-2's, which have a struct each
    for family in FAMILIES.values():
        functions |= named.functions(family) if family.c_args else {}
    if re.search(rf"\bint\s+{PAGED}\s*\(".encode(), b"".join(path.read_bytes() for path in beside(file.path))):
        for name in (family.signatures["attention"].function for family in FAMILIES.values()):
            functions[name] = replace(functions[name], paged=functools.partial(paged_attention, stages))
    return replace(impl, functions=functions)


def beside(source: Path) -> list[Path]:
    """The file, and the headers that it includes from its own folder."""
    return [path for path in nvcc.dependencies(source) if path.parent == source.parent]


def tunables(source: Path) -> list[str]:
    """The macros that the file and the headers beside it test for. A plain `#define` would override a setting."""
    text = b"\n".join(path.read_bytes() for path in beside(source))
    guards = re.findall(rb"#\s*ifndef\s+(\w+)\s+#\s*define\s+\1[ \t\r]*$", text, re.MULTILINE)
    return sorted({name.decode().lower() for name in TESTED_MACRO.findall(text) if name not in guards})
