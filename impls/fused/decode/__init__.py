"""One new token a row, through the whole block in one launch."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from gpt2block.contract import Bounds, Spec
from gpt2block.native.abi import Call, fields
from gpt2block.native.library import Entry, dense
from gpt2block.native.stages import has_vector_strides, pointers

SOURCE = Path(__file__).with_name("decode.cu")
MOST_ROWS = 64  # the products take eight rows at a time, so many rows are work for the GEMMs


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


def covers(bounds: Bounds) -> bool:
    """Whether there is a cache that the kernel can work on in place."""
    if bounds.kv is None or len(bounds.kv[0]) > MOST_ROWS:
        return False
    return all(tensor.stride(2) == tensor.shape[3] and has_vector_strides(tensor) for tensor in bounds.kv)


def step(function: Entry, packed: Sequence[Tensor], spec: Spec, x: Tensor, bounds: Bounds) -> Tensor:
    """`packed` has the weights of qkv, proj and the MLP."""
    assert bounds.kv
    counts = [None if tensor is None else tensor.contiguous() for tensor in (bounds.past, bounds.start, bounds.length)]
    x = dense(x)
    out = torch.empty_like(x)
    args = DecodeArgs(
        Call(),
        *pointers(packed),
        *(spec.width, spec.heads, spec.inner, spec.eps, spec.scale, x.data_ptr(), out.data_ptr()),
        *(CacheView(tensor.data_ptr(), *tensor.stride()[:2]) for tensor in bounds.kv),
        *pointers(counts),
        *(len(x), bounds.kv[0].shape[2]),
    )
    function(args, x.device, None)
    return out
