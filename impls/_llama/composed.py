"""The Llama stages, put together from one backend's GEMM and its fused operators.

RMSNorm        one GEMM for q, k and v, RoPE in place        attention        GEMM + residual
RMSNorm        one GEMM for gate and up, SwiGLU              GEMM + residual
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gpt2block.core.impl import StageFunction
from gpt2block.core.spec import Spec
from gpt2block.impls import _fp8
from gpt2block.impls._operators import Operators, Rotation


class Linears(Protocol):
    """A backend's linear layers. `stage` says whose tunables apply."""

    def pack(self, stage: str, weight: Tensor, bias: Tensor | None, spec: Spec) -> Any:
        """`weight` is `(out, in)`."""

    def apply(self, stage: str, x: Tensor, layer: Any, spec: Spec, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Fp8Linears:
    """Each row of the input is quantised by its own maximum."""

    kernels: _fp8.Kernels

    def pack(self, stage: str, weight: Tensor, bias: Tensor | None, spec: Spec) -> Any:
        return self.kernels.pack(stage, weight.T, bias_or_zeros(weight, bias), **spec.tunables(stage))

    def apply(self, stage: str, x: Tensor, layer: Any, spec: Spec, residual: Tensor | None = None) -> Tensor:
        return self.kernels.linear(stage, self.kernels.quantise(x), layer, residual, **spec.tunables(stage))


def bias_or_zeros(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.new_zeros(len(weight)) if bias is None else bias


def merged_qkv(weights: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """From the weights of the qkv step."""
    matrices, biases = list(weights[:3]), weights[3:6]
    has_bias = any(bias is not None for bias in biases)
    return torch.cat(matrices), torch.cat([*map(bias_or_zeros, matrices, biases)]) if has_bias else None


@dataclass(frozen=True)
class Stages:
    """Their arguments are those of `eager`'s. The tunables among the keywords are in `spec` too."""

    linears: Callable[[Spec], Linears]
    operators: Operators

    def functions(
        self, attention: StageFunction, tunables: Mapping[str, Sequence[str] | None], reads_matrices: bool = True
    ) -> dict[str, StageFunction]:
        declared = functools.partial(StageFunction, takes_matmul=False, takes_spec=True, reads_matrices=reads_matrices)
        return {
            "rms_norm": StageFunction(self.rms_norm, takes_matmul=False),
            "qkv_rope": declared(self.qkv_rope, self.pack_qkv, tunables["qkv"]),
            "grouped_attention": attention,
            "o_proj": declared(self.o_proj, self.pack_proj, tunables["proj"]),
            "gated_mlp": declared(self.gated_mlp, self.pack_mlp, tunables["mlp"]),
        }

    def rms_norm(self, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        return self.operators.add_rms_norm(x, None, norm_weight, eps)[0]

    def pack_qkv(self, *weights: Any, spec: Spec, **_: Any) -> Any:
        return self.linears(spec).pack("qkv", *merged_qkv(weights), spec)

    def qkv_rope(self, x: Tensor, *given: Any, spec: Spec, packed: Any, **_: Any) -> Tensor:
        *_weights, q_norm, k_norm, inv_freq, positions, eps, rope_scale = given
        qkv = self.linears(spec).apply("qkv", x, packed, spec)
        q, k, _v = qkv.view(len(x), -1, spec.head_dim).split_with_sizes((spec.heads, spec.kv_heads, spec.kv_heads), 1)
        self.operators.rope((q, k), (q, k), Rotation(positions, inv_freq, rope_scale, q_norm, k_norm, eps))
        return qkv

    def pack_proj(self, o_weight: Tensor, o_bias: Tensor | None, *, spec: Spec, **_: Any) -> Any:
        return self.linears(spec).pack("proj", o_weight, o_bias, spec)

    def o_proj(self, x: Tensor, *given: Any, spec: Spec, packed: Any, **_: Any) -> Tensor:
        return self.linears(spec).apply("proj", x, packed, spec, residual=given[-1])

    def pack_mlp(self, gate: Tensor, up: Tensor, down: Tensor, *, spec: Spec, **_: Any) -> list[Any]:
        return [self.linears(spec).pack("mlp", weight, None, spec) for weight in (torch.cat([gate, up]), down)]

    def gated_mlp(self, x: Tensor, *given: Any, spec: Spec, packed: Any, **_: Any) -> Tensor:
        return self.linears(spec).apply("mlp", self.hidden(x, packed[0], spec), packed[1], spec, residual=given[-1])

    def hidden(self, x: Tensor, gate_and_up: Any, spec: Spec) -> Tensor:
        return self.operators.swiglu(*self.linears(spec).apply("mlp", x, gate_and_up, spec).chunk(2, 1))
