"""A linear layer with four-bit weights, as two operators: one packs it once, and one applies it."""

from typing import Any

import torch
from torch import Tensor

from gpt2block.core import int4
from gpt2block.core.block import on_device
from gpt2block.core.errors import UsageError
from gpt2block.core.masking import described
from gpt2block.ops.definition import require, require_dims


def require_16_bits(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.bfloat16, torch.float16) or not tensor.shape[-1]:
        raise UsageError(
            f"{name} must be torch.bfloat16 or torch.float16 with some inputs, and is {described(tensor)}."
        )


def check_weight(weight: Tensor) -> None:
    require_dims("weight", weight, "out, in")
    require_16_bits("weight", weight)


def kernels_of(impl: str) -> Any:
    """A module with `packed_shapes`, `pack` and `linear`. The last packed tensor is the bias."""
    if impl == "triton":
        from gpt2block.impls.triton import int4_linear

        return int4_linear
    from gpt2block.impls import _cuda_int4

    return _cuda_int4


def register(impl: str) -> None:
    def packed_shapes(weight: Tensor, bias: Tensor | None) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Raises for wrong arguments."""
        check_weight(weight)
        if bias is not None:
            require("bias", bias, weight.shape[:1], weight)
        return kernels_of(impl).packed_shapes(*weight.shape, weight.dtype)

    def empty_packed(weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        return [weight.new_empty(shape, dtype=dtype) for shape, dtype in packed_shapes(weight, bias)]

    def pack(weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        packed_shapes(weight, bias)
        int4.require_finite("weight", weight)
        with on_device(weight.device):
            return kernels_of(impl).pack(weight, weight.new_zeros(len(weight)) if bias is None else bias.clone())

    def result_shape(x: Tensor, packed: list[Tensor]) -> tuple[int, ...]:
        """Raises for wrong arguments."""
        require_dims("x", x, "..., in")
        require_16_bits("x", x)
        outputs = packed[-1].numel() if packed else 0
        wanted = [
            (shape, dtype, x.device, True)
            for shape, dtype in kernels_of(impl).packed_shapes(outputs, x.shape[-1], x.dtype)
        ]
        if [(tuple(each.shape), each.dtype, each.device, each.is_contiguous()) for each in packed] != wanted:
            raise UsageError(f"packed is not what {impl}_int4_pack makes of a weight for x, which is {described(x)}.")
        return *x.shape[:-1], outputs

    def empty_result(x: Tensor, packed: list[Tensor]) -> Tensor:
        return x.new_empty(result_shape(x, packed))

    def linear(x: Tensor, packed: list[Tensor]) -> Tensor:
        if 0 in (shape := result_shape(x, packed)):
            return x.new_empty(shape)
        with on_device(x.device):
            return kernels_of(impl).linear(x.reshape(-1, x.shape[-1]), packed).view(shape)

    torch.library.custom_op(f"gpt2block::{impl}_int4_pack", pack, mutates_args=()).register_fake(empty_packed)
    torch.library.custom_op(f"gpt2block::{impl}_int4_linear", linear, mutates_args=()).register_fake(empty_result)


@torch.library.custom_op("gpt2block::int4_quantise", mutates_args=())
def quantise(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For users' kernels, which the verdict holds to these very codes."""
    check_weight(weight)
    codes, zeros, scales = int4.quantise(weight)
    return codes, zeros, scales


@quantise.register_fake
def empty_quantised(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = len(weight), int4.groups_in(weight.shape[1])
    return (
        weight.new_empty(weight.shape, dtype=torch.uint8),
        weight.new_empty(groups, dtype=torch.uint8),
        weight.new_empty(groups),
    )
