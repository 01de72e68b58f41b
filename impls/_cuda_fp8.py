"""The CUDA kernels for `impls/_fp8.py`, from `csrc/fp8`: the persistent GEMM and attention, with other operands."""

import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any

from torch import Tensor

from gpt2block.core import fp8
from gpt2block.core.impl import CudaUnit, Impl, StageFunction
from gpt2block.core.spec import Spec
from gpt2block.impls import _fp8
from gpt2block.impls._architectures import Kernels
from gpt2block.impls._fp8 import Codes, empty_codes
from gpt2block.native import abi
from gpt2block.native.library import CFunction, dense, pointers
from gpt2block.native.stages import NativeStages, StageSource, attention_args

SOURCES = {  # that each stage builds. `plain` serves the MLP only where a swap has cut it off from its LayerNorm
    "layernorm": ("rows",),
    "qkv": ("plain",),
    "attention": ("attention",),
    "proj": ("residual",),
    "mlp": ("gelu", "residual"),
}


class NextLayer(Structure):
    _fields_ = abi.fields(c_void_p, "packed") + abi.fields(c_int64, "out_features")


def next_layer(layer: Any) -> NextLayer:
    packed, bias = layer
    return NextLayer(*pointers([packed]), len(bias))


class QuantiseArgs(abi.Args):
    _fields_ = (
        abi.fields(c_void_p, "x weight bias out scales")
        + abi.fields(c_int64, "rows width")
        + abi.fields(c_float, "eps")
        + abi.fields(c_int32, "gelu")
        + abi.fields(NextLayer, "next")
    )


class Fp8LinearArgs(abi.Args):
    _fields_ = (
        abi.fields(c_void_p, "weight bias weight_scale x x_scales residual out out_scale")
        + abi.fields(c_int64, "rows in_features out_features scale_stride")
        + abi.fields(NextLayer, "next")
    )


class CudaKernels:
    def __init__(self, kernels: Kernels) -> None:
        plain = kernels.sources
        self._attention_tunables = plain["attention"].tunables
        self._stages = {
            (stage, name): NativeStages(
                {stage: StageSource([kernels.csrc / f"fp8/{name}.cu"], plain[stage].tunables)}, kernels.macros
            )
            for stage, names in {**SOURCES, "mlp": (*SOURCES["mlp"], "plain")}.items()
            for name in names
        }

    def units(self, stage: str, spec: Spec, sources: Sequence[str] = ()) -> list[CudaUnit]:
        built = (self._stages[stage, name] for name in sources or SOURCES[stage])
        return [unit for stages in built for unit in stages.units(stage, spec, spec.precision)]

    def pack(self, stage: str, weight: Tensor, bias: Tensor, /, **tunables: Any) -> tuple[Tensor | None, Tensor]:
        """The bias stays for its size and its type."""
        tensors = dense(weight), dense(bias), fp8.weight_scale(weight)
        args = Fp8LinearArgs(in_features=len(weight), out_features=len(bias))
        args.weight, args.bias, args.weight_scale = pointers(tensors)
        return self._function(stage, SOURCES[stage][-1], "linear", bias, tunables).pack(args, bias.device), bias

    def quantise(self, x: Tensor, gelu: bool = False) -> Codes:
        return self._rows(QuantiseArgs(gelu=gelu), x, {})

    def normalise(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, then: Any, /, **tunables: Any) -> Codes:
        weight, bias = dense(weight), dense(bias)
        args = QuantiseArgs(weight=weight.data_ptr(), bias=bias.data_ptr(), eps=eps, next=next_layer(then))
        return self._rows(args, x, tunables)

    def linear(self, stage: str, x: Codes, layer: Any, residual: Tensor | None = None, /, **tunables: Any) -> Tensor:
        if residual is None:
            return self._gemm(stage, "plain", x, layer, tunables)
        return self._gemm(stage, "residual", x, layer, tunables, residual=dense(residual))

    def linear_gelu(self, x: Codes, layer: Any, scale: Tensor, then: Any, /, **tunables: Any) -> Codes:
        return Codes(self._gemm("mlp", "gelu", x, layer, tunables, out_scale=scale, then=then), scale)

    def attention(self, scale: Tensor) -> StageFunction:
        return StageFunction(
            functools.partial(self._attend, scale), tunables=self._attention_tunables, takes_matmul=False
        )

    def _rows(self, args: QuantiseArgs, x: Tensor, tunables: Mapping[str, Any]) -> Codes:
        x, out = dense(x), empty_codes(x)
        args.x, args.out, args.scales = pointers((x, *out))
        args.rows, args.width = x.shape
        self._function("layernorm", "rows", "quantise", x, tunables)(args, x.device, None)
        return out

    def _attend(
        self,
        out_scale: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        scale: float,
        start: Tensor | None = None,
        length: Tensor | None = None,
        **tunables: Any,
    ) -> Tensor:
        with attention_args(q, k, v, causal, scale, start, length, fp8.CODE) as (args, out):
            self._function("attention", "attention", "attention", q, tunables)(args, q.device, out_scale)
        return out

    def _gemm(
        self,
        stage: str,
        source: str,
        x: Codes,
        layer: Any,
        tunables: Mapping[str, Any],
        residual: Tensor | None = None,
        out_scale: Tensor | None = None,
        then: Any = None,
    ) -> Tensor:
        (packed, bias), (rows, inputs) = layer, x.values.shape
        out = bias.new_empty(rows, len(bias), dtype=bias.dtype if out_scale is None else fp8.CODE)
        args = Fp8LinearArgs(rows=rows, in_features=inputs, out_features=len(bias), scale_stride=len(x.scales) == rows)
        args.x, args.x_scales, args.residual, args.out, args.out_scale = pointers((*x, residual, out, out_scale))
        if then:
            args.next = next_layer(then)
        self._function(stage, source, "linear", bias, tunables)(args, out.device, packed)
        return out

    def _function(self, stage: str, source: str, entry: str, like: Tensor, tunables: Mapping[str, Any]) -> CFunction:
        return self._stages[stage, source].function(stage, like, entry, matmul="fp8", **tunables)


def make_fp8(name: str, kernels: Kernels, plain: Impl, dispatch: Callable[[str, Spec], Impl | None]) -> Impl:
    """`plain` has the 16-bit LayerNorm and attention, which are built only if a swap or a cache calls for them."""
    own = CudaKernels(kernels)
    return _fp8.make(name, own, plain, dispatch=dispatch, cuda_units=own.units, triton_kernels=lambda *_: ())
