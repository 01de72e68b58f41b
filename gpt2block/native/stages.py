"""Presents CUDA sources in the `extern "C"` form as Python stage functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.core.impl import CudaUnit, StageFunction, require_tunables
from gpt2block.core.precision import Precision, dtype_name, find_precision
from gpt2block.core.spec import Spec
from gpt2block.native import abi
from gpt2block.native.library import CFunction, defines, dense, has_vector_strides, pointers


@dataclass(frozen=True)
class StageSource:
    """The files of one stage, and the tunables that they read as upper-case macros."""

    files: Sequence[Path]
    tunables: Sequence[str] = ()


class NativeStages:
    """Each stage is built on its first use with a given precision, card and set of tunables."""

    def __init__(self, sources: Mapping[str, StageSource], macros: tuple[str, ...] = ()) -> None:
        self._sources, self._macros = sources, macros
        self._built: dict[tuple[Any, ...], CFunction] = {}

    def functions(self, takes_lengths: bool = True) -> dict[str, StageFunction]:
        """For an `Impl`. A library that does not take lengths is only found out by its first call with some."""
        every = {
            "layernorm": StageFunction(self.layernorm),
            "qkv": StageFunction(self.qkv, self.pack_qkv),
            "attention": StageFunction(self.attention, takes_lengths=takes_lengths),
            "proj": StageFunction(self.proj, self.pack_proj),
            "mlp": StageFunction(self.mlp, self.pack_mlp),
        }
        return {stage: replace(every[stage], tunables=source.tunables) for stage, source in self._sources.items()}

    def units(self, stage: str, spec: Spec) -> list[CudaUnit]:
        """What has to be compiled to run `stage`. Needs no GPU."""
        return self._units(stage, spec.arch, spec.precision, spec.tunables(stage))

    def layernorm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, **options: Any) -> Tensor:
        out = x.new_empty(x.shape)
        tensors = [dense(t) for t in (x, weight, bias, out)]
        self._run("layernorm", abi.LayernormArgs(abi.Call(), *pointers(tensors), *x.shape, eps), x, **options)
        return out

    def qkv(self, x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
        return self._linear("qkv", x, weight, bias, None, options)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        scale: float,
        *,
        start: Tensor | None = None,
        length: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        out, keys = q.new_empty(q.shape), k.shape[1]
        tensors = [t if has_vector_strides(t) else t.clone(memory_format=torch.contiguous_format) for t in (q, k, v)]
        views = [abi.HeadsView(t.data_ptr(), *t.stride()[:3]) for t in tensors]
        args = abi.AttentionArgs(abi.Call(), *views, out.data_ptr(), *q.shape, causal, scale, keys)
        if start is not None or length is not None or keys != args.seq:
            self._require_lengths(q, **options)
            counts = [None if tensor is None else tensor.contiguous() for tensor in (start, length)]
            args.start, args.length = pointers(counts)
        self._run("attention", args, q, **options)
        return out

    def proj(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, **options: Any) -> Tensor:
        return self._linear("proj", x, weight, bias, dense(residual), options)

    def mlp(
        self,
        x: Tensor,
        fc_weight: Tensor,
        fc_bias: Tensor,
        out_weight: Tensor,
        out_bias: Tensor,
        residual: Tensor,
        **options: Any,
    ) -> Tensor:
        out = x.new_empty(x.shape)
        tensors = [dense(t) for t in (x, fc_weight, fc_bias, out_weight, out_bias, residual, out)]
        self._run("mlp", abi.MlpArgs(abi.Call(), *pointers(tensors), len(x), *fc_weight.shape), x, **options)
        return out

    def pack_qkv(self, weight: Tensor, bias: Tensor, **options: Any) -> Tensor | None:
        return self._pack_linear("qkv", weight, bias, options)

    def pack_proj(self, weight: Tensor, bias: Tensor, **options: Any) -> Tensor | None:
        return self._pack_linear("proj", weight, bias, options)

    def pack_mlp(self, *weights: Tensor, **options: Any) -> Tensor | None:
        tensors = [dense(t) for t in weights]
        args = abi.MlpArgs(abi.Call(), None, *pointers(tensors), None, None, 0, *weights[0].shape)
        return self._function("mlp", weights[0], **options).pack(args, weights[0].device)

    def _linear(
        self, stage: str, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        out = x.new_empty(len(x), weight.shape[1])
        tensors = [dense(x), dense(weight), dense(bias), residual, out]
        self._run(stage, abi.LinearArgs(abi.Call(), *pointers(tensors), len(x), *weight.shape), x, **options)
        return out

    def _pack_linear(self, stage: str, weight: Tensor, bias: Tensor, options: dict[str, Any]) -> Tensor | None:
        tensors = [None, dense(weight), dense(bias), None, None]
        args = abi.LinearArgs(abi.Call(), *pointers(tensors), 0, *weight.shape)
        return self._function(stage, weight, **options).pack(args, weight.device)

    def _require_lengths(self, like: Tensor, packed: Tensor | None = None, **options: Any) -> None:
        if not self._function("attention", like, **options).takes_lengths:
            raise Unsupported(
                f"{self._sources['attention'].files[0].name} takes no sequence lengths, so it cannot run with padding "
                'or a cache. Honour keys, start and length, and export extern "C" int attention_takes_bounds() '
                "{ return 1; }, or use attention=eager."
            )

    def _run(self, stage: str, args: Any, like: Tensor, packed: Tensor | None = None, **options: Any) -> None:
        self._function(stage, like, **options)(args, like.device, packed)

    def _function(self, stage: str, like: Tensor, matmul: str | None = None, **params: Any) -> CFunction:
        key = (stage, like.device, like.dtype, matmul, *params.items())
        if key not in self._built:
            precision = find_precision(dtype_name(like.dtype), matmul)
            self._built[key] = CFunction(self._units(stage, arch_of(like.device), precision, params), stage)
        return self._built[key]

    def _units(self, stage: str, arch: int | None, precision: Precision, params: Mapping[str, Any]) -> list[CudaUnit]:
        if arch is None:
            raise Unsupported(f"A CUDA kernel for {stage} needs an NVIDIA GPU, and this is a CPU.")
        source = self._sources[stage]
        require_tunables(stage, params, source.tunables)
        return [CudaUnit(file, arch, (*defines(precision, params), *self._macros)) for file in source.files]


def arch_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
