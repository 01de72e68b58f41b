"""Importing this registers the `cuda` and `triton` stages as `torch.ops.gpt2block.<impl>_<stage>`.

An operator takes the arguments of its stage function, and then `matmul`. `torch.compile` traces it as one opaque
node. It keeps no state, so a kernel that repacks its weights does so on every call. It has no gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpt2block import catalog
from gpt2block.block import arch_of, on_device, operand_type
from gpt2block.bounds import check_counts, described, is_like
from gpt2block.contract import Spec, dtype_name
from gpt2block.plan import owner

IMPLS = ("cuda", "triton")
SHAPES = {  # of each stage's leading tensors, and last of its result
    "layernorm": {"x": "rows width", "weight": "width", "bias": "width", "result": "rows width"},
    "qkv": {"x": "rows width", "weight": "width out", "bias": "out", "result": "rows out"},
    "attention": {
        "q": "batch seq heads head_dim",
        "k": "batch keys heads head_dim",
        "v": "batch keys heads head_dim",
        "result": "batch seq heads head_dim",
    },
    "proj": {
        "x": "rows width",
        "weight": "width width",
        "bias": "width",
        "residual": "rows width",
        "result": "rows width",
    },
    "mlp": {
        "x": "rows width",
        "fc_weight": "width inner",
        "fc_bias": "inner",
        "out_weight": "inner width",
        "out_bias": "width",
        "residual": "rows width",
        "result": "rows width",
    },
}
SCALARS = {
    "layernorm": ["float eps"],
    "attention": ["bool causal", "float scale", "Tensor? start=None", "Tensor? length=None"],
}


def register(impl: str, stage: str) -> None:
    *names, _ = SHAPES[stage]
    parameters = [*(f"Tensor {name}" for name in names), *SCALARS.get(stage, ()), "*", "str? matmul=None"]

    def empty_result(*args: Any, matmul: str | None = None) -> Tensor:
        sizes = sizes_of(stage, args)
        out: Tensor = args[0].new_empty([sizes[size] for size in SHAPES[stage]["result"].split()])
        return out

    def run(*args: Any, matmul: str | None = None) -> Tensor:
        sizes, like = sizes_of(stage, args), args[0]
        if like.numel() == 0:
            return empty_result(*args)
        heads = sizes.get("heads", 1)
        width = sizes.get("width") or heads * sizes["head_dim"]
        kernel = kernel_for(impl, stage, width, heads, sizes.get("inner", width), like.dtype, matmul, like.device)
        bounds = dict(zip(("start", "length"), args[5:], strict=False)) if stage == "attention" else {}
        with on_device(like.device):
            return kernel(*args[: len(args) - len(bounds)], **bounds)

    schema = f"({', '.join(parameters)}) -> Tensor"
    torch.library.custom_op(f"gpt2block::{impl}_{stage}", run, mutates_args=(), schema=schema).register_fake(
        empty_result
    )


def sizes_of(stage: str, args: tuple[Any, ...]) -> dict[str, int]:
    """The named sizes of SHAPES. Inside a block they hold by construction, so the kernels never check them."""
    *expected, _ = SHAPES[stage].items()
    sizes: dict[str, int] = {}
    like = args[0]
    for (name, shape), tensor in zip(expected, args, strict=False):
        sizes = dict(zip(shape.split(), tensor.shape, strict=False)) | sizes
        if "out" in sizes:
            sizes["out"] = 3 * sizes["width"]
        if not is_like(tensor, tuple(sizes.get(size) for size in shape.split()), like.dtype, like.device):
            wanted = ", ".join(f"{size}={sizes[size]}" if size in sizes else size for size in shape.split())
            raise ValueError(
                f"{stage} takes {name} as ({wanted}) {like.dtype} on {like.device}, and got {described(tensor)}."
            )
    if stage == "attention":
        if sizes["keys"] < sizes["seq"]:
            raise ValueError(
                f"attention takes at least as many keys as queries, and got {sizes['keys']} for {sizes['seq']}."
            )
        for name, counts in zip(("start", "length"), args[5:], strict=False):
            check_counts(name, counts, like)
    return sizes


@functools.cache
def kernel_for(
    impl: str,
    stage: str,
    width: int,
    heads: int,
    inner: int,
    dtype: torch.dtype,
    matmul: str | None,
    device: torch.device,
) -> Callable[..., Tensor]:
    """The function that a block of this size would call. Raises Unsupported if there is none."""
    storage = dtype_name(dtype)
    matmul = operand_type(storage, matmul)
    spec = Spec(width, heads, inner, eps=0, scale=1, causal=True, dtype=storage, matmul=matmul, arch=arch_of(device))
    return functools.partial(getattr(catalog.load(owner(impl, stage, spec)), stage), matmul=matmul)


for _impl in IMPLS:
    for _stage in SHAPES:
        register(_impl, _stage)
