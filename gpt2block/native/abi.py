"""The structs of the headers in `include/`, for ctypes."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Call(Structure):
    _fields_ = fields(c_uint64, "size") + fields(c_void_p, "stream workspace packed")


class Args(Structure):
    """What a library's function takes. ctypes appends a subclass's fields to these."""

    _fields_ = fields(Call, "call")


class NestingArgs(Structure):
    """The same, where the first field is another function's whole struct."""

    @property
    def call(self) -> Any:
        return Call.from_buffer(self)


class LayernormArgs(Args):
    _fields_ = fields(c_void_p, "x weight bias out") + fields(c_int64, "rows width") + fields(c_float, "eps")


class LinearArgs(Args):
    _fields_ = fields(c_void_p, "x weight bias residual out") + fields(c_int64, "rows in_features out_features")


class HeadsView(Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "batch_stride seq_stride head_stride")


class AttentionArgs(Args):
    _fields_ = (
        fields(HeadsView, "q k v")
        + fields(c_void_p, "out")
        + fields(c_int64, "batch seq heads head_dim")
        + fields(c_int32, "causal")
        + fields(c_float, "scale")
        + fields(c_int64, "keys")
        + fields(c_void_p, "start length")
    )


class KvScale(Structure):
    _fields_ = fields(c_void_p, "on_device") + fields(c_float, "value")


class PagedAttentionArgs(NestingArgs):
    _fields_ = (
        fields(AttentionArgs, "attention")
        + fields(c_void_p, "pages")
        + fields(c_int64, "pages_stride page_count page_size kv_heads")
        + fields(c_int32, "kv_fp8")
        + fields(KvScale, "k_scale v_scale")
    )


class MlpArgs(Args):
    _fields_ = fields(c_void_p, "x fc_weight fc_bias out_weight out_bias residual out") + fields(
        c_int64, "rows width inner"
    )


class LayernormQkvArgs(Args):
    _fields_ = (
        fields(c_void_p, "x norm_weight norm_bias weight bias out")
        + fields(c_int64, "rows width out_features")
        + fields(c_float, "eps")
    )


class AttentionProjArgs(Args):
    _fields_ = (
        fields(HeadsView, "q k v")
        + fields(c_void_p, "weight bias residual out")
        + fields(c_int64, "batch seq heads head_dim width")
        + fields(c_int32, "causal")
        + fields(c_float, "scale")
        + fields(c_int64, "keys")
        + fields(c_void_p, "start length")
    )


class ProjLayernormArgs(Args):
    _fields_ = (
        fields(c_void_p, "x weight bias residual norm_weight norm_bias out new_residual")
        + fields(c_int64, "rows width")
        + fields(c_float, "eps")
    )


class LayernormMlpArgs(Args):
    _fields_ = (
        fields(c_void_p, "x norm_weight norm_bias fc_weight fc_bias out_weight out_bias out")
        + fields(c_int64, "rows width inner")
        + fields(c_float, "eps")
    )


class WholeBlockArgs(Args):
    _fields_ = (
        fields(c_void_p, "ln_1_weight ln_1_bias qkv_weight qkv_bias proj_weight proj_bias ln_2_weight ln_2_bias")
        + fields(c_void_p, "fc_weight fc_bias out_weight out_bias x out")
        + fields(c_int64, "batch seq width heads inner")
        + fields(c_int32, "causal")
        + fields(c_float, "eps scale")
    )


class LlamaArgs(Args):
    _fields_ = (
        fields(c_void_p, "x residual positions")
        + fields(HeadsView, "q k v")
        + fields(c_void_p, "start length norm_weight mlp_norm_weight")
        + fields(c_void_p, "q_weight k_weight v_weight q_bias k_bias v_bias q_norm k_norm inv_freq")
        + fields(c_void_p, "o_weight o_bias gate_weight up_weight down_weight out new_residual")
        + fields(c_int64, "rows batch seq keys width heads kv_heads head_dim inner")
        + fields(c_int32, "causal")
        + fields(c_float, "eps rope_scale scale")
    )
