"""The structs of `csrc/fused`, for ctypes."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint64, c_void_p

from gpt2block.impls._cached_attention import CacheArgs
from gpt2block.native.abi import Args, fields


class FoldedArgs(Args):
    _fields_ = (
        fields(c_void_p, "norm_weight norm_bias weight bias out_weight out_bias")
        + fields(c_int64, "width features")
        + fields(c_float, "eps")
        + fields(c_void_p, "x out")
        + fields(c_int64, "rows")
    )


class BlockArgs(Args):
    _fields_ = (
        fields(c_void_p, "qkv proj mlp")
        + fields(c_int64, "width heads inner")
        + fields(c_float, "eps scale")
        + fields(c_int32, "causal launch")
        + fields(c_void_p, "x out")
        + fields(c_int64, "batch seq")
        + fields(CacheArgs, "cache")
        + fields(c_int64, "capacity")
        + fields(c_void_p, "start length down")
        + fields(c_int64, "kv_heads head_dim")
        + fields(c_float, "rope_scale")
        + fields(c_void_p, "inv_freq q_norm k_norm positions")
    )


class ConvertingArgs(Args):
    _fields_ = (
        fields(c_void_p * 12, "parameters")
        + fields(c_void_p, "x out")
        + fields(c_int64, "batch seq")
        + fields(c_int32, "causal")
    )


class CacheView(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "batch_stride head_stride")


class DecodeArgs(Args):
    _fields_ = (
        fields(c_void_p, "qkv proj mlp")
        + fields(c_int32, "width heads inner")
        + fields(c_float, "eps scale")
        + fields(c_void_p, "x out")
        + fields(CacheView, "k v")
        + fields(c_void_p, "past start length")
        + fields(c_int32, "batch capacity")
    )


class TileRecord(Structure):
    _fields_ = fields(c_uint64, "asked started ended") + fields(c_int32, "sm worker stage row column")
