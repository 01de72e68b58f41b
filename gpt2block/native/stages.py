"""Presents CUDA sources in the `extern "C"` form as Python stage functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt2block.contract import Spec, Unsupported, dtype_name
from gpt2block.native import abi
from gpt2block.native.library import ALIGNMENT, Entry, defines, dense
from gpt2block.native.nvcc import Unit
from gpt2block.steps import reject_unknown


@dataclass(frozen=True)
class Source:
    """The files of one stage, and the tunables that they read as upper-case macros."""

    files: Sequence[Path]
    tunables: Sequence[str] = ()


class NativeStages:
    """Each stage is built on its first use with a given precision, card and set of tunables."""

    def __init__(self, **sources: Source) -> None:
        self._sources = sources
        self._entries: dict[tuple[Any, ...], Entry] = {}

    def units(self, stage: str, spec: Spec) -> list[Unit]:
        """What has to be compiled to run `stage`. Needs no GPU."""
        assert spec.arch is not None
        return self._units(stage, spec.arch, spec.dtype, spec.matmul, spec.params.get(stage, {}))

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
            self._require_bounds(q, **options)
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
        return self._entry("mlp", weights[0], **options).pack(args, weights[0].device)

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
        return self._entry(stage, weight, **options).pack(args, weight.device)

    def _require_bounds(self, like: Tensor, packed: Tensor | None = None, **options: Any) -> None:
        if not self._entry("attention", like, **options).takes_bounds:
            raise Unsupported(
                f"{self._sources['attention'].files[0].name} takes no bounds, so it cannot run with padding or a "
                'cache. Honour keys, start and length, and export extern "C" int attention_takes_bounds() { return 1; }'
                ", or use attention=eager."
            )

    def _run(self, stage: str, args: Any, like: Tensor, packed: Tensor | None = None, **options: Any) -> None:
        self._entry(stage, like, **options)(args, like.device, packed)

    def _entry(self, stage: str, like: Tensor, matmul: str | None = None, **params: Any) -> Entry:
        key = (stage, like.device, like.dtype, matmul, *params.items())
        if key not in self._entries:
            major, minor = torch.cuda.get_device_capability(like.device)
            dtype = dtype_name(like.dtype)
            self._entries[key] = Entry(self._units(stage, 10 * major + minor, dtype, matmul or dtype, params), stage)
        return self._entries[key]

    def _units(self, stage: str, arch: int, dtype: str, matmul: str, params: Mapping[str, Any]) -> list[Unit]:
        source = self._sources[stage]
        reject_unknown(stage, params, source.tunables)
        return [Unit(file, arch, defines(dtype, matmul, params)) for file in source.files]


def pointers(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def has_vector_strides(view: Tensor) -> bool:
    *outer, inner = view.stride()
    offsets = (view.data_ptr(), *(stride * view.element_size() for stride in outer))
    return inner == 1 and all(offset > 0 and offset % ALIGNMENT == 0 for offset in offsets)
