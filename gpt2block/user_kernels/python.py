"""A user's `.py` file: its stages and fusions, or its `block`. Their signatures declare what they take."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import BLOCK, PAGED, STEPS, Family, Signature
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.masking import described
from gpt2block.core.precision import PRECISIONS
from gpt2block.core.spec import ForwardContext, Spec
from gpt2block.families import FAMILIES
from gpt2block.user_kernels.block import Forward, whole_block
from gpt2block.user_kernels.files import KernelFile
from gpt2block.user_kernels.scope import Scope, call_on, is_triton
from gpt2block.user_kernels.sources import python_sources

Namespace = Mapping[str, Any]
Caller = Callable[..., Any]  # gets a device, a function and its arguments
PAGED_ARGUMENTS = ("q", "k", "v", "pages", "causal", "scale")
SUPPLIED = ("matmul", "packed", "start", "length", "kv_scales")  # the contract's keywords, so never tunables


class MalformedOutput(UsageError):
    """A function returned something that the rest of the block cannot take."""


def from_file(file: KernelFile) -> Impl:
    namespace, scope = executed(file.path, file.version)
    in_triton = scope.has_triton()
    impl = from_namespace(file.name, namespace, in_triton, scope.call)

    def check(stage: str, spec: Spec) -> None:
        require_function(file, namespace, spec.family, BLOCK if file.whole_block else stage)

    def prepare(weights: dict[str, Tensor], spec: Spec) -> tuple[Forward, object]:
        signature = spec.family.signatures[BLOCK]
        function = impl.functions[signature.function]
        scalars = [getattr(spec, name) for name in signature.scalars]
        keywords = function.keywords(BLOCK, spec)
        if function.pack:
            keywords["packed"] = function.pack(weights, **keywords)
        return lambda x: function.call(x, weights, *scalars, **keywords), keywords.get("packed")

    def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
        if not in_triton:
            return []
        from gpt2block.native.triton_launch import compile_span

        return compile_span(STEPS[0], lambda weights: fuse(STEPS, weights, spec).run, spec, context)

    if not file.whole_block:
        return replace(impl, check=check, from_file=True)
    fuse = functools.partial(whole_block, file.name, prepare)
    return replace(impl, check=check, from_file=True, fuse=fuse, whole_block=True, triton_kernels=triton_kernels)


def from_namespace(name: str, namespace: Namespace, in_triton: bool, caller: Caller = call_on) -> Impl:
    """Its other names mean nothing here. Only code that is `in_triton` is called to find its kernels."""
    functions = {
        signature.function: stage_function(signature, namespace, caller)
        for family in FAMILIES.values()
        for signature in family.signatures.values()
        if callable(namespace.get(signature.function)) and not is_triton(namespace[signature.function])
    }

    def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
        if not in_triton or not (function := functions.get(spec.family.signatures[stage].function)):
            return []
        from gpt2block.native.triton_launch import compile_stage

        return compile_stage(stage, function, spec, context)

    return Impl(name=name, functions=functions, families=None, precisions=PRECISIONS, triton_kernels=triton_kernels)


def stage_function(signature: Signature, namespace: Namespace, caller: Caller) -> StageFunction:
    function, pack = namespace[signature.function], namespace.get(f"pack_{signature.function}")
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    tunables = [p.name for p in parameters.values() if p.default is not p.empty and p.name not in SUPPLIED]
    call = adapted(function, caller)
    shapes = [signature.tensors.get(name) for name in signature.arguments]
    like = shapes.index(signature.result) if signature.result in shapes else None  # an argument of the result's shape

    def checked(*args: Any, **keywords: Any) -> Any:
        """The block reshapes the result, which would hide a wrong layout or turn it into an obscure error."""
        returned = call(*args, **keywords)
        for out in pair_in(returned) if signature.returns_residual else (returned,):
            if not isinstance(out, Tensor):
                raise MalformedOutput(f"the function returned {type(out).__name__}, and must return a Tensor")
            if like is not None and out.shape != (shape := args[like].shape):
                raise MalformedOutput(f"the output has shape {tuple(out.shape)}, and must have {tuple(shape)}")
        return returned

    plain = StageFunction(
        checked,
        pack=adapted(pack, caller, drops_any=True) if callable(pack) else None,
        tunables=None if takes_any else tunables,
        takes_lengths={"start", "length"} <= parameters.keys(),
    )
    is_attention = "q" in signature.tensors and not signature.adds_residual
    return with_pages(plain, namespace[PAGED], caller) if is_attention and PAGED in namespace else plain


def with_pages(attention: StageFunction, function: Callable[..., Any], caller: Caller) -> StageFunction:
    """Each of the two gets those tunables that it declares."""
    try:
        (declared := inspect.signature(function)).bind(*PAGED_ARGUMENTS, start=None, length=None)
    except TypeError as error:
        wanted = f"def {PAGED}({', '.join(PAGED_ARGUMENTS)}, *, start, length, kv_scales=None)"
        raise UsageError(f"{PAGED} must be a plain `{wanted}`: {error}.") from None
    own = [p.name for p in declared.parameters.values() if p.default is not p.empty and p.name not in SUPPLIED]
    call = adapted(function, caller, drops_any=True)

    def paged(q: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if keywords["kv_scales"] and "kv_scales" not in declared.parameters:
            raise Unsupported(f"{PAGED} takes no FP8 cache. Give it the keyword kv_scales=None, or leave kv_dtype out.")
        if not isinstance(out := call(q, *args, **keywords), Tensor) or out.shape != q.shape:
            raise MalformedOutput(f"{PAGED} returned {described(out)}, and must return a {tuple(q.shape)} Tensor")
        return out

    def dense(*args: Any, **keywords: Any) -> Tensor:
        if "start" in keywords and not attention.takes_lengths:
            raise Unsupported(
                f"Only the file's {PAGED} takes sequence lengths. Add page_size=16, or give its other attention "
                "function the keywords start=None and length=None."
            )
        unknown = {*own} - {*(own if attention.tunables is None else attention.tunables)}
        return attention.call(*args, **{name: value for name, value in keywords.items() if name not in unknown})

    tunables = None if attention.tunables is None else [*dict.fromkeys((*attention.tunables, *own))]
    return replace(attention, call=dense, paged=paged, tunables=tunables, takes_lengths=True)


def pair_in(returned: object) -> Sequence[object]:
    if isinstance(returned, tuple | list) and len(returned) == 2:
        return returned
    found = f"{len(returned)} values" if isinstance(returned, tuple | list) else type(returned).__name__
    raise MalformedOutput(f"the function returned {found}, and must return a pair: (normalised, new residual)")


def adapted(function: Callable[..., Any], caller: Caller, drops_any: bool = False) -> Callable[..., Any]:
    """Drops `matmul`, or under `drops_any` any keyword, that it does not declare."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def call(first: Any, *args: Any, **offered: Any) -> Any:
        unwanted = offered if drops_any else ("matmul",)
        keywords = {k: v for k, v in offered.items() if takes_any or k in parameters or k not in unwanted}
        tensor = first if isinstance(first, Tensor) else next(iter(first.values()))
        return caller(tensor.device, function, first, *args, **keywords)

    return call


@functools.cache  # a file that serves several stages, or a stage and the block, runs once
def executed(path: Path, version: str) -> tuple[Namespace, Scope]:
    scope = Scope(path, python_sources(path))
    return scope.execute(f"gpt2block_file_{version}"), scope


def require_function(file: KernelFile, namespace: Namespace, family: Family, key: str) -> None:
    signatures, signature = family.signatures, family.signature(key)
    name, arguments = signature.function, signature.arguments
    function, wanted = namespace.get(name), f"def {name}({', '.join(arguments)})"
    if not callable(function):
        others = [f"{k}={file}" for k, other in signatures.items() if inspect.isfunction(namespace.get(other.function))]
        hint = f" As it is, it can be used in {' or '.join(others)}." if others else ""
        for other in FAMILIES.values():
            if key in other.signatures and inspect.isfunction(namespace.get(theirs := other.signatures[key].function)):
                hint += f" Its {theirs} serves {other.name} blocks, and this is a {family.name} block."
        raise UsageError(f"{file} has no function {name}. Add `{wanted}`.{hint}")
    if is_triton(function):
        raise UsageError(f"{file}'s {name} is a Triton kernel. Rename it, and launch it from a plain `{wanted}`.")
    declared = inspect.signature(function)
    supplied = {"matmul", "packed"} if f"pack_{name}" in namespace else {"matmul"}
    try:
        declared.bind(*arguments, **dict.fromkeys(supplied & declared.parameters.keys()))
    except TypeError as error:
        raise UsageError(f"{file}'s {name} must take `{wanted}`, and any more need defaults: {error}.") from None
