"""One linear layer with four-bit weights, for `torch.ops`: the qkv stage's GEMM, from `csrc/int4`."""

import functools

import torch
from torch import Tensor

from gpt2block.core import int4
from gpt2block.core.errors import Unsupported
from gpt2block.impls._architectures import BLACKWELL, HOPPER, TILE_K
from gpt2block.native.abi import LinearArgs
from gpt2block.native.library import CFunction, dense, pointers
from gpt2block.native.stages import NativeStages, arch_of, gemm_args


def packed_shapes(outputs: int, inputs: int, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The bytes are those of `PackedLinear`."""
    if outputs % TILE_K or inputs % TILE_K or not outputs:
        raise Unsupported(
            f"cuda's int4 takes sizes that are multiples of {TILE_K}, not {outputs} × {inputs}. Use triton's."
        )
    groups = int4.groups_in(inputs)
    return [
        ((outputs * (inputs // 2 + 4 * groups + 8) + 2 * groups * int4.GROUP_SIZE,), torch.uint8),
        ((outputs,), dtype),
    ]


@functools.cache
def stages_for(arch: int | None) -> NativeStages:
    for kernels in (HOPPER, BLACKWELL):
        if arch in kernels.archs:
            return NativeStages(kernels.sources)
    raise Unsupported("cuda's int4 needs Hopper or Blackwell. Use triton's.")


def gemm_for(like: Tensor) -> CFunction:
    return stages_for(arch_of(like.device)).function("qkv", like, matmul="int4")


def pack(weight: Tensor, bias: Tensor) -> list[Tensor | None]:
    tensors = dense(weight.T), dense(bias)
    return [gemm_for(weight).pack(gemm_args("qkv", tensors), weight.device), bias]


def linear(x: Tensor, packed: list[Tensor]) -> Tensor:
    (weights, bias), x = packed, dense(x)
    out = x.new_empty(len(x), len(bias))
    args = LinearArgs(rows=len(x), in_features=x.shape[1], out_features=len(bias))
    args.x, args.out = pointers((x, out))
    gemm_for(x)(args, x.device, dense(weights))
    return out
