"""`impls/_operators.py` in CUDA, from `csrc/operators`."""

import math
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p

from torch import Tensor

from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.impls._operators import Pair, Rotation, require_row
from gpt2block.impls._portable_cuda import CSRC
from gpt2block.native.abi import Args, fields
from gpt2block.native.library import dense, pointers
from gpt2block.native.stages import NativeStages, StageSource

VEC = 8  # elements
NATIVE = NativeStages({"operators": StageSource([CSRC / "operators/operators.cu"])})


class RmsNormArgs(Args):
    _fields_ = (
        fields(c_void_p, "x residual weight out total")
        + fields(c_int64, "rows width")
        + fields(c_float, "eps")
        + fields(c_int32, "aligned")
    )


class RopeHeads(Structure):
    _fields_ = fields(c_void_p, "source norm to") + fields(
        c_int64, "from_token_stride from_head_stride to_token_stride to_head_stride heads"
    )


class TokenPositions(Structure):
    _fields_ = fields(c_void_p, "given past") + fields(c_int32, "seq")


class RopeArgs(Args):
    _fields_ = (
        fields(RopeHeads, "q k")
        + fields(TokenPositions, "positions")
        + fields(c_void_p, "inv_freq")
        + fields(c_int64, "tokens half")
        + fields(c_float, "scale eps")
        + fields(c_int32, "aligned")
    )


class SwigluArgs(Args):
    _fields_ = (
        fields(c_void_p, "gate up out")
        + fields(c_int64, "rows inner gate_stride up_stride")
        + fields(c_int32, "aligned")
    )


class SoftmaxArgs(Args):
    _fields_ = (
        fields(c_void_p, "scores mask out")
        + fields(c_int64 * 3, "mask_strides")
        + fields(c_int64, "batch heads seq keys")
        + fields(c_float, "scale")
        + fields(c_int32, "causal aligned")
    )


def units(spec: Spec) -> list[CudaUnit]:
    return NATIVE.units("operators", spec, find_precision(spec.dtype))


def in_vectors(size: int, *views: Tensor) -> bool:
    """Whether rows of this size are whole vectors, and start on one in each of the views."""
    offsets = size
    for view in views:
        offsets |= view.data_ptr() // view.element_size() | math.gcd(*view.stride()[:-1])
    return offsets % VEC == 0


def launch(name: str, args: Args, like: Tensor) -> None:
    NATIVE.function("operators", like, name)(args, like.device, None)


class CudaOperators:
    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Pair:
        (rows, width), out = x.shape, x.new_empty(x.shape)
        require_row("width", width)
        added, total = (None, None) if residual is None else (dense(residual), x.new_empty(x.shape))
        tensors = dense(x), added, dense(weight), out, total
        args = RmsNormArgs(rows=rows, width=width, eps=eps, aligned=in_vectors(width))
        args.x, args.residual, args.weight, args.out, args.total = pointers(tensors)
        launch("add_rms_norm", args, x)
        return out, x if total is None else total

    def rope(self, given: Pair, out: Pair, rotation: Rotation) -> None:
        tokens, _, head_dim = given[0].shape
        positions, inv_freq = rotation.positions.contiguous(), dense(rotation.inv_freq)
        norms = [None if norm is None else dense(norm) for norm in (rotation.q_norm, rotation.k_norm)]
        args = RopeArgs(tokens=tokens, half=head_dim // 2, scale=rotation.scale, eps=rotation.eps)
        args.q, args.k = (
            RopeHeads(*pointers((source, norm, to)), *source.stride()[:2], *to.stride()[:2], source.shape[1])
            for source, norm, to in zip(given, norms, out, strict=True)
        )
        args.positions.given, args.inv_freq = pointers((positions, inv_freq))
        args.aligned = in_vectors(head_dim // 2, *given, *out)
        launch("rope", args, out[0])

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        (rows, inner), out = gate.shape, gate.new_empty(gate.shape)
        gate, up = (tensor if tensor.stride(1) == 1 else dense(tensor) for tensor in (gate, up))
        args = SwigluArgs(rows=rows, inner=inner, gate_stride=gate.stride(0), up_stride=up.stride(0))
        args.gate, args.up, args.out = pointers((gate, up, out))
        args.aligned = in_vectors(inner, gate, up)
        launch("swiglu", args, out)
        return out

    def masked_softmax(self, scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        scores, out = dense(scores), scores.new_empty(scores.shape)
        args = SoftmaxArgs(scale=scale, causal=causal)
        args.batch, args.heads, args.seq, args.keys = scores.shape
        require_row("keys", args.keys)
        args.aligned = in_vectors(args.keys)
        if mask is not None:
            mask = mask if mask.stride(3) == 1 else dense(mask)
            args.mask_strides, args.aligned = mask.stride()[:3], in_vectors(args.keys, mask)
        args.scores, args.mask, args.out = pointers((scores, mask, out))
        launch("masked_softmax", args, out)
        return out
