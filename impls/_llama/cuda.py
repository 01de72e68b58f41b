"""A Llama block in hand-written CUDA, one stage at a time: GPT-2's GEMMs and attention, and the fused operators."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from gpt2block.core.impl import CudaUnit, Impl, StageFunction
from gpt2block.core.precision import FLOAT_PRECISIONS, FP8_PRECISIONS, INT4_PRECISIONS
from gpt2block.core.spec import Spec
from gpt2block.impls import _cuda_operators, _paged_attention, cuda, cuda_fp32, cuda_mma
from gpt2block.impls._architectures import BLACKWELL, HEAD_DIMS, HOPPER, TILE_K, Kernels, head_macros
from gpt2block.impls._cached_attention import attend_and_append
from gpt2block.impls._cuda_fp8 import CudaKernels
from gpt2block.impls._llama.composed import Fp8Linears, Stages, bias_or_zeros
from gpt2block.native.abi import LinearArgs
from gpt2block.native.library import dense, pointers
from gpt2block.native.stages import NativeStages, StageSource, gemm_args

GEMMS = {"qkv": ("qkv",), "proj": ("proj",), "mlp": ("qkv", "proj")}  # GPT-2's stages without and with a residual
FP8_GEMMS = {"qkv": "plain", "proj": "residual"}


class Layer(NamedTuple):
    matrix: Tensor | None  # (in, out), unless the kernel has packed it
    bias: Tensor
    packed: Tensor | None


class Backend:
    """The linear layers and the attention of one folder of `csrc`. `kernels` is given for Hopper's and Blackwell's."""

    def __init__(self, sources: Mapping[str, StageSource], kernels: Kernels | None = None) -> None:
        self._sources, self._kernels = sources, kernels
        self._macros = kernels.macros if kernels else ()
        self._fp8 = CudaKernels(kernels) if kernels else None
        self._gemms = NativeStages(
            {gemm: replace(sources[gemm], tunables=sources["mlp"].tunables) for gemm in GEMMS["mlp"]}, self._macros
        )
        self._attention = functools.cache(self._attention_for)

    def functions(self) -> dict[str, StageFunction]:
        tunables = {stage: source.tunables for stage, source in self._sources.items()}
        attention = StageFunction(
            self.attend,
            tunables=tunables["attention"],
            takes_lengths=True,
            with_cache=self.attend_and_append if self._kernels else None,
        )
        stages = Stages(
            lambda spec: Fp8Linears(self._fp8) if self._fp8 and spec.precision.is_fp8 else self,
            _cuda_operators.CudaOperators(),
        )
        return stages.functions(attention, tunables, reads_matrices=False)

    def units(self, stage: str, spec: Spec) -> list[CudaUnit]:
        if stage == "attention":
            return self._attention(spec.head_dim, spec.group).units(stage, spec)
        units = [] if stage == "proj" else _cuda_operators.units(spec)
        if stage == "layernorm":
            return units
        if self._fp8 and spec.precision.is_fp8:
            gemms = self._fp8.units(stage, spec, [FP8_GEMMS[gemm] for gemm in GEMMS[stage]])
            return [*units, *self._fp8.units("layernorm", spec), *gemms]
        tuned = replace(spec, params=dict.fromkeys(GEMMS[stage], spec.tunables(stage)))
        return [*units, *(unit for gemm in GEMMS[stage] for unit in self._gemms.units(gemm, tuned))]

    def pack(self, stage: str, weight: Tensor, bias: Tensor | None, spec: Spec) -> Layer:
        """Both GEMMs take the same format, whatever their tiles."""
        matrix, bias = dense(weight.T), dense(bias_or_zeros(weight, bias))
        packer = self._gemms.function("proj", matrix, matmul=spec.matmul)
        packed = packer.pack(gemm_args("proj", (matrix, bias)), matrix.device)
        return Layer(matrix if packed is None else None, bias, packed)

    def apply(self, stage: str, x: Tensor, layer: Layer, spec: Spec, residual: Tensor | None = None) -> Tensor:
        (rows, inputs), outputs = x.shape, len(layer.bias)
        tensors = dense(x), layer.matrix, layer.bias, None if residual is None else dense(residual)
        out = x.new_empty(rows, outputs)
        args = LinearArgs(rows=rows, in_features=inputs, out_features=outputs)
        args.x, args.weight, args.bias, args.residual, args.out = pointers((*tensors, out))
        gemm = self._gemms.function(
            "qkv" if residual is None else "proj", x, matmul=spec.matmul, **spec.tunables(stage)
        )
        gemm(args, x.device, layer.packed)
        return out

    def attend(self, q: Tensor, k: Tensor, *rest: Any, **options: Any) -> Tensor:
        return self._attention(q.shape[3], q.shape[2] // k.shape[2]).attention(q, k, *rest, **options)

    def attend_and_append(self, q: Tensor, k: Tensor, *rest: Any, **options: Any) -> Tensor | None:
        return attend_and_append(self._attention(q.shape[3], q.shape[2] // k.shape[2]), q, k, *rest, **options)

    def _attention_for(self, head_dim: int, group: int) -> NativeStages:
        macros = head_macros(head_dim if self._kernels else TILE_K, group)  # the others take any size as they are
        return NativeStages(self._sources, (*self._macros, *macros))


def port(impl: Impl, backend: Backend, **changes: Any) -> Impl:
    return replace(impl, functions=backend.functions(), cuda_units=backend.units, families=("llama",), **changes)


def make(name: str, kernels: Kernels) -> Impl:
    kernels = replace(kernels, head_dims=HEAD_DIMS)

    plain = Impl(
        name=name,
        dispatch=functools.partial(cuda.backend, kernels),
        check=cuda.check,
        precisions=(*FLOAT_PRECISIONS, *FP8_PRECISIONS, *INT4_PRECISIONS),
    )
    return port(plain, Backend(kernels.sources, kernels), paged_units=_paged_attention.units)


def by_card(stage: str, spec: Spec) -> Impl | None:
    return ON_BLACKWELL if spec.arch in BLACKWELL.archs else ON_HOPPER.dispatch(stage, spec)


MMA, FP32 = (port(module.IMPL, Backend(module.NATIVE.sources)) for module in (cuda_mma, cuda_fp32))
ON_HOPPER, ON_BLACKWELL = make("cuda", HOPPER), make("cuda", BLACKWELL)
IMPL = replace(ON_HOPPER, dispatch=by_card)
