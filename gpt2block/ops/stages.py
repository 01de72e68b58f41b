"""GPT-2's `cuda` and `triton` stages, as `torch.ops.gpt2block.<impl>_<stage>`.

An operator takes the arguments of its stage function, and then `matmul`. It keeps no state, so a kernel that
repacks its weights does so on every call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.block import on_device
from gpt2block.core.errors import UsageError
from gpt2block.core.family import Family, Signature
from gpt2block.core.masking import check_counts, described, is_like
from gpt2block.core.planner import owner
from gpt2block.core.precision import dtype_name, find_precision
from gpt2block.core.spec import Spec
from gpt2block.native.stages import arch_of
from gpt2block.user_kernels.load import load

LENGTHS = ("start", "length")  # attention's optional arguments
PER_CALL = ("rows", "batch", "seq", "keys")  # the sizes on which the choice of a kernel does not depend


def register(impl: str, family: Family, stage: str) -> None:
    signature = family.signatures[stage]
    parameters = [f"Tensor {name}" for name in signature.tensors]
    parameters += [f"{kind.__name__} {name}" for name, kind in signature.scalars.items()]
    if stage == "attention":
        parameters += [f"Tensor? {name}=None" for name in LENGTHS]
    count = len(signature.arguments)

    def empty_result(*args: Any, matmul: str | None = None) -> Tensor:
        return args[0].new_empty(shape_of(signature.result, sizes_of(signature, args)))

    def run(*args: Any, matmul: str | None = None) -> Tensor:
        like = args[0]
        if like.numel() == 0:
            return empty_result(*args)
        fixed = {name: size for name, size in sizes_of(signature, args).items() if name not in PER_CALL}
        kernel = kernel_for(impl, family, stage, like.dtype, matmul, like.device, **fixed)
        with on_device(like.device):
            return kernel(*args[:count], **dict(zip(LENGTHS, args[count:], strict=False)))

    schema = f"({', '.join(parameters)}, *, str? matmul=None) -> Tensor"
    operator = torch.library.custom_op(f"gpt2block::{impl}_{signature.function}", run, mutates_args=(), schema=schema)
    operator.register_fake(empty_result)


def sizes_of(signature: Signature, args: tuple[Any, ...]) -> dict[str, int]:
    """The signature's named sizes. Inside a block they hold by construction, so the kernels never check them."""
    sizes: dict[str, int] = {}
    like = args[0]
    for (name, shape), tensor in zip(signature.tensors.items(), args, strict=False):
        sizes = {term: size for term, size in zip(shape.split(), tensor.shape, strict=False) if "*" not in term} | sizes
        if not is_like(tensor, expected := shape_of(shape, sizes), like.dtype, like.device):
            terms = zip(shape.split(), expected, strict=True)
            wanted = ", ".join(term if size is None else f"{term}={size}" for term, size in terms)
            raise UsageError(
                f"{signature.function} takes {name} as ({wanted}) {like.dtype} on {like.device}, "
                f"and got {described(tensor)}."
            )
    if "keys" in sizes and (keys := sizes["keys"]) < sizes["seq"]:
        raise UsageError(f"attention takes at least as many keys as queries, and got {keys} for {sizes['seq']}.")
    for name, counts in zip(LENGTHS, args[len(signature.arguments) :], strict=False):
        check_counts(name, counts, like)
    return sizes


def shape_of(shape: str, sizes: dict[str, int]) -> tuple[int | None, ...]:
    terms = (term.rpartition("*") for term in shape.split())
    return tuple(int(factor or 1) * sizes[name] if name in sizes else None for factor, _, name in terms)


@functools.cache
def kernel_for(
    impl: str, family: Family, stage: str, dtype: torch.dtype, matmul: str | None, device: torch.device, **sizes: int
) -> Callable[..., Tensor]:
    """The function that a block of these sizes would call. Raises Unsupported if there is none."""
    heads = sizes.get("heads", 1)
    width = sizes.get("width") or heads * sizes["head_dim"]
    spec = Spec(
        width=width,
        heads=heads,
        kv_heads=sizes.get("kv_heads", heads),
        head_dim=width // heads,
        inner=sizes.get("inner", width),
        eps=0,
        scale=1,
        family=family,
        precision=find_precision(dtype_name(dtype), matmul),
        causal=True,
        arch=arch_of(device),
    )
    function = owner(load(impl), stage, spec).functions[family.signatures[stage].function]
    return functools.partial(function.call, **function.keywords(stage, spec))
