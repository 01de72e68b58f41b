"""What an operator other than a stage consists of, and its registration with PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt2block.core.block import on_device
from gpt2block.core.errors import UsageError
from gpt2block.core.masking import described, is_like
from gpt2block.core.precision import dtype_name


class Operator(NamedTuple):
    schema: str
    check: Callable[..., tuple[Tensor, ...]]  # raises for wrong arguments, and gives a tensor like each result
    run: Callable[..., Any]  # takes what `kernels_of` gives first
    kernels_of: Callable[[str, torch.device], Any]  # by the implementation's name


def require(name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None) -> None:
    if not is_like(tensor, tuple(shape), dtype := dtype or like.dtype, like.device):
        raise UsageError(f"{name} must be {tuple(shape)} {dtype} on {like.device}, and is {described(tensor)}.")


def require_dims(name: str, tensor: Tensor, shape: str) -> None:
    """`shape` may start with `...`, for any number of dimensions."""
    count = len(shape.removeprefix("..., ").split())
    if tensor.dim() < count or (tensor.dim() > count and not shape.startswith("...")):
        raise UsageError(f"{name} must be ({shape}), and is {described(tensor)}.")


def register(impl: str, operator: Operator) -> None:
    def empty_results(*args: Any) -> Any:
        dtype_name(args[0].dtype)  # which refuses a type that no kernel has
        results = tuple(like.new_empty(like.shape) for like in operator.check(*args))
        return results if len(results) > 1 else results[0]

    def run(*args: Any) -> Any:
        dtype_name(args[0].dtype)
        likes = operator.check(*args)
        if not any(like.numel() for like in likes):
            return empty_results(*args)
        with on_device(device := likes[0].device):
            return operator.run(operator.kernels_of(impl, device), *args)

    name = f"gpt2block::{impl}_{operator.run.__name__}"
    torch.library.custom_op(name, run, mutates_args=(), schema=operator.schema).register_fake(empty_results)
