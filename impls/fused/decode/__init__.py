"""One new token a row, through the whole block in one launch."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from gpt2block.contract import Spec
from gpt2block.impls import cuda
from gpt2block.native.abi import Call, fields
from gpt2block.native.library import Entry, defines, dense
from gpt2block.native.nvcc import Unit
from gpt2block.native.stages import has_vector_strides

SOURCE = Path(__file__).with_name("decode.cu")
MOST_ROWS = 64  # the kernel takes eight at a time, so beyond that the GEMMs are faster


class CacheView(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "batch_stride head_stride")


class DecodeArgs(Structure):
    _fields_ = (
        fields(Call, "call")
        + fields(c_void_p, "qkv proj mlp")
        + fields(c_int32, "width heads inner")
        + fields(c_float, "eps scale")
        + fields(c_void_p, "x out")
        + fields(CacheView, "k v")
        + fields(c_void_p, "past start length")
        + fields(c_int32, "batch capacity")
    )


def unit(spec: Spec) -> Unit:
    return Unit(SOURCE, cuda.HOPPER, defines(spec.dtype, spec.matmul))


def covers(kv: Sequence[Tensor]) -> bool:
    """Whether the kernel can work on this cache in place."""
    return len(kv[0]) <= MOST_ROWS and all(t.stride(2) == t.shape[3] and has_vector_strides(t) for t in kv)


def step(
    function: Entry, packed: Sequence[Tensor], spec: Spec, x: Tensor, kv: Sequence[Tensor], *counts: Tensor | None
) -> Tensor:
    """`packed` has the weights of qkv, proj and the MLP. `counts` are past, start and length."""
    x, counts = dense(x), tuple(None if tensor is None else tensor.contiguous() for tensor in counts)
    out = torch.empty_like(x)
    args = DecodeArgs(
        Call(),
        *(tensor.data_ptr() for tensor in packed),
        *(spec.width, spec.heads, spec.inner, spec.eps, spec.scale, x.data_ptr(), out.data_ptr()),
        *(CacheView(tensor.data_ptr(), *tensor.stride()[:2]) for tensor in kv),
        *(None if tensor is None else tensor.data_ptr() for tensor in counts),
        *(len(x), kv[0].shape[2]),
    )
    function(args, x.device, None)
    return out
