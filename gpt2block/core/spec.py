"""What an implementation is told about a block, and what it gives back: spans of steps that run as one piece."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gpt2block.core.family import STAGES, Family, HFBlock, Hyperparameters, stages_of
from gpt2block.core.precision import Precision

if TYPE_CHECKING:
    from torch import Tensor

    from gpt2block.core.kv_cache import KVCache

LAUNCHES = ("auto", "chain", "single")

Params = Mapping[str, Mapping[str, Any]]  # tunables by stage or fusion
T = TypeVar("T")
OpenRange = Callable[[str], AbstractContextManager[Any]]


@dataclass(frozen=True, kw_only=True)
class Spec(Hyperparameters):
    """Everything about a block that is fixed when it is built. Batch and sequence length are not."""

    family: Family
    precision: Precision
    causal: bool
    arch: int | None  # compute capability as in sm_90; None on a CPU
    launch: str = "auto"
    params: Params = field(default_factory=dict)
    fresh_weights: bool = False  # the block is refreshed before each call, and no call has padding or a cache
    open_range: OpenRange | None = None  # names a stage for a profiler, if one is listening
    trace_tiles: bool = False  # a megakernel keeps a record of its tiles

    @property
    def dtype(self) -> str:
        return self.precision.storage.name

    @property
    def matmul(self) -> str:
        return self.precision.operand.name

    @property
    def where(self) -> str:
        return "a CPU" if self.arch is None else f"sm_{self.arch}"

    def tunables(self, stage: str) -> Mapping[str, Any]:
        return self.params.get(stage, {})


@dataclass(frozen=True)
class Weights:
    """A Hugging Face block's parameters. `weights[step]` has them in the order that the stage function takes them."""

    source: HFBlock
    by_step: Mapping[str, tuple[Any, ...]]  # tensors, and None for each optional one that the block lacks
    kept: list[Any] = field(default_factory=list)

    @classmethod
    def made_up(cls, spec: Spec, make: Callable[[tuple[int, ...], str], Tensor]) -> Weights:
        """Without a Hugging Face block. `make` gets a shape and the name of a type."""
        family, by_step = spec.family, {}
        for step, keys in family.parameters.items():
            shapes = family.weight_shapes(step, spec).items()
            made = {key: make(shape, "fp32" if family.is_shared(key) else spec.dtype) for key, shape in shapes}
            by_step[step] = tuple(map(made.get, keys))
        return cls(None, by_step)

    def __getitem__(self, step: str) -> tuple[Any, ...]:
        return self.by_step[step]

    @property
    def parameters(self) -> list[Tensor]:
        """Those that lie where the block's own do."""
        others = {id(None), *map(id, self.kept)}
        return [tensor for tensors in self.by_step.values() for tensor in tensors if id(tensor) not in others]

    def keep(self, packed: T) -> T:
        """Every copy that is made of the parameters goes through here, so that it can be renewed at its address."""
        self.kept.append(packed)
        return packed


class CacheFormat(NamedTuple):
    layout: str = "dense"
    page_size: int = 0
    kv_dtype: str | None = None  # None for the storage type

    def capacity_for(self, positions: int) -> int:
        """In whole pages."""
        return positions + -positions % (self.page_size or 1)


class AttentionMetadata(NamedTuple):
    """Which keys a call attends to. The counts are int32 `(batch,)` tensors on the device."""

    cache: KVCache | None = None
    start: Tensor | None = None  # the first valid key
    length: Tensor | None = None  # one past the last


class ForwardContext(NamedTuple):
    """What changes from call to call, besides the values."""

    batch: int
    seq: int
    metadata: AttentionMetadata | None = None  # None without padding and without a cache
    positions: Tensor | None = None  # RoPE's, int32 (batch, seq). None counts on from each row's `past`, or from 0


# (value, residual, context) → (value, residual). Both are (rows, features). They are one tensor at the start of the
# block, after proj and at the end.
SpanFn = Callable[["Tensor", "Tensor", ForwardContext], tuple["Tensor", "Tensor"]]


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


@dataclass(frozen=True)
class Span:
    steps: tuple[str, ...]
    name: str  # of the implementation that really runs them
    run: SpanFn
    takes_metadata: bool = False  # its attention serves padding and caches
    from_file: bool = False  # a user's kernel, which the verifier puts guards around
    reads_parameters: bool = True  # False if its calls read packed weights alone
    reads_matrices: bool = True  # False if they read no more of the parameters than the vectors
    parts: tuple[Span, ...] = ()  # the same kernels in narrower spans, where they can also run apart
    plain_call: Callable[[Tensor], Tensor] | None = None  # a whole block's `run` on (batch, seq, width), with no mask
    kernel_stages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for profiles, by a kernel's bare name
    tiles: Callable[[], list[TileRun]] | None = None  # under `Spec.trace_tiles`: those that ran since the last call

    @property
    def stages(self) -> tuple[str, ...]:
        return stages_of(self.steps)


def chain(functions: Sequence[SpanFn]) -> SpanFn:
    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        for function in functions:
            value, residual = function(value, residual, context)
        return value, residual

    return run


def narrowest(spans: Iterable[Span]) -> tuple[Span, ...]:
    """The smallest pieces that can be verified and timed alone."""
    return tuple(part for span in spans for part in span.parts or (span,))


def ran_by(spans: Iterable[Span]) -> dict[str, str]:
    """What runs each stage. The two LayerNorms can differ, as in `fused+cuda`."""
    pieces = narrowest(spans)
    return {stage: "+".join(dict.fromkeys(span.name for span in pieces if stage in span.stages)) for stage in STAGES}
