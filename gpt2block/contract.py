"""What an implementation is told and what it hands back. Importing this does not import PyTorch.

An implementation is a module in `impls/`. Every one of its names is optional:

- `layernorm`, `qkv`, `attention`, `proj`, `mlp`: the stage functions, with the signatures in `impls/eager.py`.
  A function also gets `matmul` and its entries of `params`, as keywords, if it declares them. An `attention` that
  does not declare `start` and `length` is refused for padding and caches.
- `pack_<stage>(*weights)`: runs once, outside the timing. The stage function gets its result as `packed=`.
- `fuse(steps, weights, spec) -> Span | None`: one piece of work for several consecutive steps.
- `check(stage, spec)`: raises `Unsupported` for a case that the stage does not cover.
- `variant(stage, spec) -> str | None`: the sibling module that runs this stage for this card or precision.
- `units(stage, spec) -> list[nvcc.Unit]`: the CUDA sources that the stage needs, so that all can be built at once.
- `BOUNDED`: the module whose attention kernel serves this one for padding and caches.
- `SINGLE_LAUNCH`: present if `fuse` serves `launch=single`, which is refused for any other.
- `FALLBACK`: the module that runs a step which this one has neither fused nor a function for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

STAGES = ("layernorm", "qkv", "attention", "proj", "mlp")
STEPS = ("ln_1", "qkv", "attention", "proj", "ln_2", "mlp")  # the layernorm stage runs twice
STAGE_OF = dict(zip(STEPS, ("layernorm", "qkv", "attention", "proj", "layernorm", "mlp"), strict=True))
LAUNCHES = ("auto", "chain", "single")
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
MATMULS = {"bf16": ("bf16",), "fp16": ("fp16",), "fp32": ("fp32", "tf32", "fp16")}  # by storage type


class Unsupported(ValueError):
    """A valid case that an implementation does not cover. The message names both, and what to use instead."""


def default_impl(arch: int | None) -> str:
    return "fused" if arch is not None and arch >= 80 else "eager"


def stock_dtype(matmul: str) -> str:
    """The type in which Hugging Face's own error is taken. tf32 has fp16's mantissa."""
    return "fp16" if matmul == "tf32" else matmul


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, TORCH_DTYPES[name])
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    for name, spelled in TORCH_DTYPES.items():
        if str(dtype) == f"torch.{spelled}":
            return name
    raise Unsupported(f"gpt2block runs in bfloat16, float16 or float32, not {dtype}. Convert the model with .to().")


@dataclass(frozen=True)
class Spec:
    """Everything about a block that is fixed when it is built. Batch and sequence length are not."""

    width: int
    heads: int
    inner: int
    eps: float
    scale: float
    causal: bool
    dtype: str
    matmul: str
    arch: int | None  # compute capability as in sm_90; None on a CPU
    launch: str = "auto"
    params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by stage
    traced: bool = False  # a launch that holds the whole block keeps a record of its tiles

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Weights:
    """A Hugging Face block's parameters by step, in the order that the step's stage function takes them."""

    source: Any  # the GPT2Block that owns them
    ln_1: tuple[Tensor, ...]
    qkv: tuple[Tensor, ...]
    proj: tuple[Tensor, ...]
    ln_2: tuple[Tensor, ...]
    mlp: tuple[Tensor, ...]
    attention: tuple[Tensor, ...] = ()

    def of(self, step: str) -> tuple[Tensor, ...]:
        tensors: tuple[Tensor, ...] = getattr(self, step)
        return tensors


class Shape(NamedTuple):
    batch: int
    seq: int


class Bounds(NamedTuple):
    """Which keys a call attends to. The counts are int32 `(batch,)` tensors on the device, and any may be None."""

    kv: tuple[Tensor, Tensor] | None = None  # (batch, heads, capacity, head_dim), with a capacity of at least `seq`
    past: Tensor | None = None  # how many positions of `kv` are filled
    start: Tensor | None = None  # the first valid key
    length: Tensor | None = None  # one past the last


class TileRun(NamedTuple):
    """One tile within a launch. Times are nanoseconds on the card's clock."""

    stages: tuple[str, ...]
    sm: int
    worker: int  # among those of its CTA
    row: int
    column: int
    asked: int  # the worker was free for it
    started: int  # its operands had come
    ended: int


# (value, residual, shape) -> (value, residual). Both are (rows, features). They are one tensor at the start of the
# block, after proj and at the end. One that covers attention serves padding and caches by declaring a fourth
# parameter, `bounds: Bounds | None = None`.
Run = Callable[..., tuple["Tensor", "Tensor"]]


@dataclass(frozen=True)
class Span:
    """Consecutive steps that run as one piece, and so are timed and judged as one."""

    steps: tuple[str, ...]
    name: str  # the implementation that really runs them
    run: Run
    parts: tuple[Span, ...] = ()  # the same kernels in narrower spans, where they can also run apart
    direct: Callable[[Tensor], Tensor] | None = None  # a whole block's `run` on (batch, seq, width), with no reshaping
    kernels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for profiles: stages by a kernel's bare name
    tiles: Callable[[], list[TileRun]] | None = None  # under `Spec.traced`: those that ran since the last call
    bypasses_parts: Callable[[Shape, Bounds], bool] | None = None  # whether such a call has a kernel of its own

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(STAGE_OF[step] for step in self.steps)
