"""Every stage in Triton. norm.py, gemm.py and flash.py hold a kernel each, and tiles.py their shapes by card.

A stage's `tunables` are the fields of its tile, as in `params.attention.block_m=64`. Those of `mlp` go to both of its
GEMMs. On a CPU the kernels run in Triton's interpreter, which is slow but checks their arithmetic.
"""

from typing import Any

from torch import Tensor

from gpt2block.core import int4
from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.precision import FLOAT_PRECISIONS, INT4_PRECISIONS
from gpt2block.core.spec import ForwardContext, Spec
from gpt2block.impls import _fp8
from gpt2block.impls.triton import tiles
from gpt2block.impls.triton.flash import attend
from gpt2block.impls.triton.fp8 import TritonKernels
from gpt2block.impls.triton.gemm import linear
from gpt2block.impls.triton.layer import Layer, pack
from gpt2block.impls.triton.norm import normalise
from gpt2block.impls.triton.paged import paged_attention
from gpt2block.native.triton_launch import compile_stage

MAX_HEAD_DIM = 128


def layernorm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, matmul: str | None = None, **tunables: Any
) -> Tensor:
    return normalise(x, weight, bias, eps, **tunables)


def qkv(
    x: Tensor, weight: Tensor, bias: Tensor, matmul: str | None = None, packed: Layer | None = None, **tunables: Any
) -> Tensor:
    return linear(x, packed or pack(weight, bias, matmul), **tunables)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    *,
    start: Tensor | None = None,
    length: Tensor | None = None,
    matmul: str | None = None,
    **tunables: Any,
) -> Tensor:
    return attend(q, k, v, causal, scale, matmul, start, length, **tunables)


def proj(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor,
    matmul: str | None = None,
    packed: Layer | None = None,
    **tunables: Any,
) -> Tensor:
    return linear(x, packed or pack(weight, bias, matmul), residual, **tunables)


def mlp(
    x: Tensor,
    fc_weight: Tensor,
    fc_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    residual: Tensor,
    matmul: str | None = None,
    packed: tuple[Layer, Layer] | None = None,
    **tunables: Any,
) -> Tensor:
    fc, out = packed or pack_mlp(fc_weight, fc_bias, out_weight, out_bias, matmul)
    return linear(linear(x, fc, gelu=True, **tunables), out, residual, **tunables)


def pack_qkv(weight: Tensor, bias: Tensor, matmul: str | None, **_tunables: Any) -> Layer:
    return pack(weight, bias, matmul)


pack_proj = pack_qkv


def pack_mlp(
    fc_weight: Tensor, fc_bias: Tensor, out_weight: Tensor, out_bias: Tensor, matmul: str | None, **_tunables: Any
) -> tuple[Layer, Layer]:
    return pack(fc_weight, fc_bias, matmul), pack(out_weight, out_bias, matmul)


def check(stage: str, spec: Spec) -> None:
    if spec.arch is None and spec.dtype == "bf16":
        raise Unsupported("On a CPU, Triton's interpreter cannot compute in dtype=bf16. Use dtype=fp32 or dtype=fp16.")
    if spec.arch is not None and spec.arch < 80:
        raise Unsupported(f"The Triton kernels need sm_80 or later, and this card is sm_{spec.arch}. Use impl=eager.")
    if spec.precision.is_fp8 and spec.arch is not None:
        _fp8.require_card(spec)
    if stage == "attention" and spec.head_dim > MAX_HEAD_DIM:
        raise Unsupported(
            f"Triton's attention covers head sizes up to {MAX_HEAD_DIM}, not {spec.head_dim}. Use attention=eager."
        )
    if spec.precision.is_int4 and spec.tunables(stage).get("block_k", 0) > int4.GROUP_SIZE:
        raise Unsupported(f"With weights=int4, params.{stage}.block_k is at most a group, {int4.GROUP_SIZE}.")
    tiles.check_tunables(stage, spec.tunables(stage), card_has_tma=spec.arch is None or spec.arch >= 90)


def triton_kernels(stage: str, spec: Spec, context: ForwardContext) -> list[Any]:
    return compile_stage(stage, FUNCTIONS[stage], spec, context)


FUNCTIONS = {  # `check` knows their tunables
    "layernorm": StageFunction(layernorm, tunables=None),
    "qkv": StageFunction(qkv, pack_qkv, tunables=None),
    "attention": StageFunction(attention, tunables=None, takes_lengths=True, paged=paged_attention),
    "proj": StageFunction(proj, pack_proj, tunables=None),
    "mlp": StageFunction(mlp, pack_mlp, tunables=None),
}
IMPL = Impl(
    name="triton",
    dispatch=lambda stage, spec: _fp8.instead(IN_FP8, spec),
    check=check,
    functions=FUNCTIONS,
    precisions=(*FLOAT_PRECISIONS, *INT4_PRECISIONS),
    triton_kernels=triton_kernels,
)
IN_FP8: Impl = _fp8.make("triton", TritonKernels(), IMPL)
