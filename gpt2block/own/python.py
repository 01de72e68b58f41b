"""A user's `.py` file: its stage functions or its `block`, checked at the door."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from gpt2block.contract import STAGES, STEPS, Span, Spec, Weights
from gpt2block.own import whole
from gpt2block.own.files import BLOCK, KernelFile
from gpt2block.steps import Kernel, bind, declared, require_tunables

ARGUMENTS = {
    "layernorm": ("x", "weight", "bias", "eps"),
    "qkv": ("x", "weight", "bias"),
    "attention": ("q", "k", "v", "causal", "scale"),
    "proj": ("x", "weight", "bias", "residual"),
    "mlp": ("x", "fc_weight", "fc_bias", "out_weight", "out_bias", "residual"),
    BLOCK: ("x", "weights", "heads", "eps", "causal", "scale"),
}


class MalformedOutput(ValueError):
    """A function returned something that the rest of the block cannot take."""


def hooks(file: KernelFile) -> dict[str, Any]:
    source, uses_triton = executed(file.path, file.version)
    portable = anywhere if uses_triton else lambda function: function
    functions: dict[str, Kernel] = {}
    for name in [BLOCK] if file.whole else STAGES:
        if callable(function := getattr(source, name, None)):
            functions[name] = checked(name, portable(function))
            if callable(pack := getattr(source, f"pack_{name}", None)):
                functions[f"pack_{name}"] = portable(pack)

    def check(stage: str, spec: Spec) -> None:
        require_function(file, source, BLOCK if file.whole else stage)

    def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span:
        whole.require_alone(file, steps, spec)
        block, tensors = functions[BLOCK], whole.named_weights(weights)
        require_tunables(BLOCK, block, spec)
        keywords = declared(block, BLOCK, spec)
        if pack := functions.get("pack_block"):
            keywords["packed"] = pack(tensors, **declared(pack, BLOCK, spec))
        return whole.span(file, lambda x: block(x, tensors, spec.heads, spec.eps, spec.causal, spec.scale, **keywords))

    def compiled_kernels(stage: str, spec: Spec, batch: int, seq: int) -> list[Any]:
        if not uses_triton:
            return []
        from gpt2block.impls.triton.launch import compile_run

        if file.whole:
            return compile_run(STEPS[0], lambda weights: fuse(STEPS, weights, spec).run, spec, batch, seq)
        step, pack = "ln_1" if stage == "layernorm" else stage, functions.get(f"pack_{stage}")
        return compile_run(step, lambda weights: bind(step, functions[stage], weights, spec, pack), spec, batch, seq)

    return {"check": check, "compiled_kernels": compiled_kernels, **({"fuse": fuse} if file.whole else functions)}


@functools.cache
def executed(path: Path, version: str) -> tuple[ModuleType, bool]:
    """Runs the file, and tells whether it or a neighbour that it imported uses Triton.

    The neighbours are then forgotten, since another version's folder may have its own of the same names.
    """
    module = ModuleType(f"gpt2block_file_{version}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    before = set(sys.modules)
    sys.path.append(str(path.parent))  # last, so that a file named triton.py can import Triton
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
        new = set(sys.modules) - before
        neighbours = {name for name in new if "." not in name and lies_in(path.parent, name)}
        imported = [sys.modules.pop(name) for name in new if name.partition(".")[0] in neighbours]
    values = (value for owner in (module, *imported) for value in vars(owner).values())
    return module, any(map(is_triton, values))


def is_triton(value: object) -> bool:
    """Triton itself, a part of it, or one of its kernels."""
    return (value.__name__ if isinstance(value, ModuleType) else type(value).__module__).partition(".")[0] == "triton"


def lies_in(folder: Path, name: str) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(place and Path(place).parent == folder for place in places)


def require_function(file: KernelFile, source: ModuleType, name: str) -> None:
    function, wanted = getattr(source, name, None), f"def {name}({', '.join(ARGUMENTS[name])})"
    if not callable(function):
        others = [f"{other}={file}" for other in ARGUMENTS if inspect.isfunction(getattr(source, other, None))]
        hint = f" As it is, it can be used in {' or '.join(others)}." if others else ""
        raise ValueError(f"{file} has no function {name}. Add `{wanted}`.{hint}")
    if is_triton(function):
        raise ValueError(f"{file}'s {name} is a Triton kernel. Rename it, and launch it from a plain `{wanted}`.")
    signature = inspect.signature(function)
    supplied = {"matmul", *(["packed"] if hasattr(source, f"pack_{name}") else [])} & set(signature.parameters)
    try:
        signature.bind(*ARGUMENTS[name], **dict.fromkeys(supplied))
    except TypeError as error:
        raise ValueError(f"{file}'s {name} must take `{wanted}`, and any more need defaults: {error}.") from None


def anywhere(function: Kernel) -> Kernel:
    """Lets a function that launches Triton kernels run on tensors that are not on a GPU."""

    @functools.wraps(function, updated=())
    def call(first: Any, *args: Any, **keywords: Any) -> Any:
        tensor = first if isinstance(first, Tensor) else first["ln_1.weight"]
        if tensor.is_cuda:
            return function(first, *args, **keywords)
        from gpt2block.own.triton import redirected

        with redirected(tensor.device):
            return function(first, *args, **keywords)

    return call


def checked(name: str, function: Kernel) -> Callable[..., Tensor]:
    """The block reshapes these results, which would hide a wrong layout or turn it into an obscure error."""
    keeps_shape = name != "qkv"

    @functools.wraps(function)
    def call(x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        out = function(x, *args, **keywords)
        if not isinstance(out, Tensor):
            raise MalformedOutput(f"the function returned {type(out).__name__}, and must return a Tensor")
        if keeps_shape and out.shape != x.shape:
            raise MalformedOutput(f"the output has shape {tuple(out.shape)}, and must have {tuple(x.shape)}")
        return out

    return call
