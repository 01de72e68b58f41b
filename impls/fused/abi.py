"""The structs of `block.h`, for ctypes."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p

from gpt2block.native.abi import Call, fields


class FoldedArgs(Structure):
    _fields_ = (
        fields(Call, "call")
        + fields(c_void_p, "gain shift weight bias out_weight out_bias")
        + fields(c_int64, "width features")
        + fields(c_float, "eps")
        + fields(c_void_p, "x out")
        + fields(c_int64, "rows")
    )


class BlockArgs(Structure):
    _fields_ = (
        fields(Call, "call")
        + fields(c_void_p, "qkv proj mlp")
        + fields(c_int64, "width heads inner")
        + fields(c_float, "eps scale")
        + fields(c_int32, "causal launch")
        + fields(c_void_p, "x out")
        + fields(c_int64, "batch seq")
    )
