"""Presents CUDA sources in the `extern "C"` form as Python stage functions."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from gpt2block.native.library import CFunction, contiguous, defines, dense, heads_view, pointers, with_vector_strides

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class StageSource:
    """The files of one stage, and the tunables that they read as upper-case macros."""

    files: Sequence[Path]
    tunables: Sequence[str] = ()


class NativeStages:
    """Each stage is built on its first use with a given precision, card and set of tunables."""

    def __init__(self, sources: Mapping[str, StageSource], macros: tuple[str, ...] = ()) -> None:
        self.sources = sources
        self._macros = macros
        self._built: dict[tuple[Any, ...], CFunction] = {}

    def functions(self, takes_lengths: bool = True) -> dict[str, StageFunction]:
        """For an `Impl`. A library that does not take lengths is only found out by its first call with some."""
        every = {
            "layernorm": StageFunction(self.layernorm),
            "qkv": StageFunction(self.qkv, functools.partial(self.pack, "qkv")),
            "attention": StageFunction(self.attention, takes_lengths=takes_lengths),
            "proj": StageFunction(self.proj, functools.partial(self.pack, "proj")),
            "mlp": StageFunction(self.mlp, functools.partial(self.pack, "mlp")),
        }
        return {stage: replace(every[stage], tunables=source.tunables) for stage, source in self.sources.items()}

    def units(self, stage: str, spec: Spec, precision: Precision | None = None) -> list[CudaUnit]:
        """What has to be compiled to run `stage`, in its own precision unless one is given. Needs no GPU."""
        return self._units(stage, spec.arch, precision or spec.precision.of([stage]), spec.tunables(stage))

    def layernorm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, **options: Any) -> Tensor:
        out = x.new_empty(x.shape)
        tensors = [dense(t) for t in (x, weight, bias, out)]
        args = abi.LayernormArgs(rows=x.shape[0], width=x.shape[1], eps=eps)
        args.x, args.weight, args.bias, args.out = pointers(tensors)
        self.function("layernorm", x, **options)(args, x.device, options.get("packed"))
        return out

    def qkv(self, x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
        return self._gemms("qkv", x, (weight, bias), None, **options)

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
        function = self.function("attention", q, **options)
        require_lengths(function, self.sources["attention"].files[0], q, k, start, length)
        with attention_args(q, k, v, causal, scale, start, length) as (args, out):
            function(args, q.device, options.get("packed"))
        return out

    def proj(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, **options: Any) -> Tensor:
        return self._gemms("proj", x, (weight, bias), dense(residual), **options)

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
        return self._gemms("mlp", x, (fc_weight, fc_bias, out_weight, out_bias), dense(residual), **options)

    def pack(self, stage: str, /, *weights: Tensor, **options: Any) -> Tensor | None:
        tensors = [dense(t) for t in weights]
        return self.function(stage, tensors[0], **options).pack(gemm_args(stage, tensors), tensors[0].device)

    def _gemms(self, stage: str, x: Tensor, weights: Tensors, residual: Tensor | None, /, **options: Any) -> Tensor:
        out = x.new_empty(x.shape[0], weights[-1].shape[0])
        x, *tensors = [dense(t) for t in (x, *weights)]
        args = gemm_args(stage, tensors)
        args.x, args.residual, args.out = pointers((x, residual, out))
        args.rows = x.shape[0]
        self.function(stage, x, **options)(args, x.device, options.get("packed"))
        return out

    def function(
        self, stage: str, like: Tensor, entry: str = "", /, matmul: str | None = None, **params: Any
    ) -> CFunction:
        """The stage's own function, or another `entry` of its library."""
        params.pop("packed", None)  # the other keywords are tunables
        key = (stage, entry, like.device, like.dtype, matmul, *params.items())
        if key not in self._built:
            precision = find_precision(dtype_name(like.dtype), matmul)
            self._built[key] = CFunction(self._units(stage, arch_of(like.device), precision, params), entry or stage)
        return self._built[key]

    def _units(self, stage: str, arch: int | None, precision: Precision, params: Mapping[str, Any]) -> list[CudaUnit]:
        if arch is None:
            raise Unsupported(f"A CUDA kernel for {stage} needs an NVIDIA GPU, and this is a CPU.")
        source = self.sources[stage]
        require_tunables(stage, params, source.tunables)
        return [CudaUnit(file, arch, (*defines(precision, params), *self._macros)) for file in source.files]


def require_lengths(
    function: CFunction, source: Path, q: Tensor, k: Tensor, start: Tensor | None, length: Tensor | None
) -> None:
    """Refuses a call with padding or a cache, unless the function has declared that it takes them."""
    if (start is not None or length is not None or k.shape[1] != q.shape[1]) and not function.takes_lengths:
        raise Unsupported(
            f"{source.name} takes no sequence lengths, so it cannot run with padding or a cache. Honour keys, "
            f'start and length, and export extern "C" int {function.name}_takes_bounds() {{ return 1; }}, '
            "or use attention=eager in its place."
        )


@contextmanager
def attention_args(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    start: Tensor | None,
    length: Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> Iterator[tuple[abi.AttentionArgs, Tensor]]:
    """With a new tensor for the result. The copies that they point to last as long as the context."""
    out = q.new_empty(q.shape, dtype=out_dtype)
    views = [with_vector_strides(t) for t in (q, k, v)]
    counts = contiguous(start, length)
    args = abi.AttentionArgs(out=out.data_ptr(), causal=causal, scale=scale, keys=k.shape[1])
    args.q, args.k, args.v = map(heads_view, views)
    args.batch, args.seq, args.heads, args.head_dim = q.shape
    args.start, args.length = pointers(counts)
    yield args, out


def gemm_args(stage: str, weights: Tensors) -> abi.Args:
    """With the weights and their sizes, which is all that packing is given."""
    inputs, outputs = weights[0].shape
    if stage == "mlp":
        args: abi.Args = abi.MlpArgs(width=inputs, inner=outputs)
        args.fc_weight, args.fc_bias, args.out_weight, args.out_bias = pointers(weights)
    else:
        args = abi.LinearArgs(in_features=inputs, out_features=outputs)
        args.weight, args.bias = pointers(weights)
    return args


def arch_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
