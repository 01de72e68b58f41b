"""Presents fusions in the `extern "C"` form as Python functions. Their structs' fields are named as their arguments."""

import functools
from typing import Any

from torch import Tensor

from gpt2block.core.family import FUSIONS
from gpt2block.core.fusions import identifier
from gpt2block.core.impl import StageFunction
from gpt2block.native import abi
from gpt2block.native.library import CFunction, dense, pointers
from gpt2block.native.stages import NativeStages, StageSource, Tensors, attention_args, require_lengths

ATTENTION_FIELDS = ("q", "k", "v", "batch", "seq", "heads", "head_dim", "causal", "scale", "keys", "start", "length")


class NativeFusions:
    """Those of one source. Each is built on its first use, as a stage is."""

    def __init__(self, source: StageSource) -> None:
        self._source = source
        self._libraries = NativeStages(dict.fromkeys(FUSIONS, source))

    def functions(self) -> dict[str, StageFunction]:
        return {
            identifier(key): StageFunction(
                getattr(self, identifier(key)),
                pack=functools.partial(self.pack, key),
                tunables=self._source.tunables,
                takes_lengths="attention" in steps,
            )
            for key, steps in FUSIONS.items()
        }

    def layernorm_qkv(
        self, x: Tensor, norm_weight: Tensor, norm_bias: Tensor, eps: float, *qkv: Tensor, **options: Any
    ) -> Tensor:
        return self._norm_first("layernorm+qkv", x, (norm_weight, norm_bias, *qkv), eps, options)

    def attention_proj(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        scale: float,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor,
        *,
        start: Tensor | None = None,
        length: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        function = self._function("attention+proj", q, options)
        require_lengths(function, self._source.files[0], q, k, start, length)
        residual, *weights = map(dense, (residual, weight, bias))
        args = weight_args("attention+proj", weights)
        with attention_args(q, k, v, causal, scale, start, length) as (attention, heads):
            for name in ATTENTION_FIELDS:
                setattr(args, name, getattr(attention, name))
            out = heads.view(residual.shape)  # the heads add up to the width
            args.residual, args.out = pointers((residual, out))
            function(args, q.device, options.get("packed"))
        return out

    def proj_layernorm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor,
        eps: float,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        out, new_residual = x.new_empty(residual.shape), x.new_empty(residual.shape)
        x, residual, *weights = map(dense, (x, residual, weight, bias, norm_weight, norm_bias))
        args = weight_args("proj+layernorm", weights)
        args.x, args.residual, args.out, args.new_residual = pointers((x, residual, out, new_residual))
        args.rows, args.eps = len(x), eps
        self._function("proj+layernorm", x, options)(args, x.device, options.get("packed"))
        return out, new_residual

    def layernorm_mlp(
        self, x: Tensor, norm_weight: Tensor, norm_bias: Tensor, eps: float, *mlp: Tensor, **options: Any
    ) -> Tensor:
        return self._norm_first("layernorm+mlp", x, (norm_weight, norm_bias, *mlp), eps, options)

    def pack(self, key: str, /, *weights: Tensor, **options: Any) -> Tensor | None:
        tensors = [dense(tensor) for tensor in weights]
        return self._function(key, tensors[0], options).pack(weight_args(key, tensors), tensors[0].device)

    def _norm_first(self, key: str, x: Tensor, weights: Tensors, eps: float, options: dict[str, Any]) -> Tensor:
        out = x.new_empty(len(x), len(weights[-1]))
        x, *tensors = map(dense, (x, *weights))
        args = weight_args(key, tensors)
        args.x, args.out = pointers((x, out))
        args.rows, args.eps = len(x), eps
        self._function(key, x, options)(args, x.device, options.get("packed"))
        return out

    def _function(self, key: str, like: Tensor, options: dict[str, Any]) -> CFunction:
        return self._libraries.function(key, like, identifier(key), **options)


def weight_args(key: str, weights: Tensors) -> abi.Args:
    """With the weights and their sizes, which is all that packing is given."""
    inputs, outputs = next(weight.shape for weight in weights if weight.dim() == 2)
    args: abi.Args
    if key == "layernorm+qkv":
        args = abi.LayernormQkvArgs(width=inputs, out_features=outputs)
        args.norm_weight, args.norm_bias, args.weight, args.bias = pointers(weights)
    elif key == "attention+proj":
        args = abi.AttentionProjArgs(width=outputs)
        args.weight, args.bias = pointers(weights)
    elif key == "proj+layernorm":
        args = abi.ProjLayernormArgs(width=outputs)
        args.weight, args.bias, args.norm_weight, args.norm_bias = pointers(weights)
    else:
        args = abi.LayernormMlpArgs(width=inputs, inner=outputs)
        args.norm_weight, args.norm_bias = pointers(weights[:2])
        args.fc_weight, args.fc_bias, args.out_weight, args.out_bias = pointers(weights[2:])
    return args
