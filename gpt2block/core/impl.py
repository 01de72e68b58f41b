"""An implementation: its kernels, and what it declares that they can do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpt2block.core.errors import UsageError
from gpt2block.core.precision import FLOAT_PRECISIONS, Precision
from gpt2block.core.spec import ForwardContext, Span, Spec, Weights


@dataclass(frozen=True)
class CudaUnit:
    """One source file, compiled one way."""

    source: Path
    arch: int
    defines: tuple[str, ...] = ()  # NAME=VALUE


@dataclass(frozen=True)
class StageFunction:
    """`call` has its family's `Signature`, and gets as keywords what is declared here."""

    call: Callable[..., Any]
    pack: Callable[..., Any] | None = None  # gets the weights and the keywords once. `call` gets its result as packed=
    tunables: Sequence[str] | None = ()  # None for any
    takes_matmul: bool = True
    takes_spec: bool = False
    reads_matrices: bool = True  # as in `Span`
    takes_lengths: bool = False  # attention's start= and length=, which serve padding and caches
    # An attention that also appends to the cache. It gets `AttentionMetadata` in place of the lengths, and gives None
    # unless that has a cache which it can work on.
    with_cache: Callable[..., Any] | None = None
    paged: Callable[..., Any] | None = None  # an attention's `paged_attention`. Without one, `call` gets a dense copy

    def keywords(self, stage: str, spec: Spec) -> dict[str, Any]:
        """Refuses a tunable that the function would ignore."""
        if self.tunables is not None:
            require_tunables(stage, spec.tunables(stage), self.tunables)
        matmul = {"matmul": spec.precision.of([stage]).operand.name} if self.takes_matmul else {}
        return {**matmul, **({"spec": spec} if self.takes_spec else {}), **spec.tunables(stage)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Impl:
    """For each step the planner asks `dispatch` and `check`, and then tries `fuse`, `functions` and `fallback`."""

    name: str
    dispatch: Callable[[str, Spec], Impl | None] = lambda stage, spec: None  # another that takes this card or case
    check: Callable[[str, Spec], None] = lambda stage, spec: None  # raises Unsupported for a case that it lacks
    fuse: Callable[[tuple[str, ...], Weights, Spec], Span | None] = lambda steps, weights, spec: None
    functions: Mapping[str, StageFunction] = field(default_factory=dict)  # by `Signature.function`
    fallback: Impl | None = None

    families: Sequence[str] | None = ("gpt2",)  # None for any. For another, the registry may have a port
    precisions: Sequence[Precision] = FLOAT_PRECISIONS
    caches: Sequence[str] = ("dense", "paged")
    single_launch: bool = False  # `fuse` serves launch=single
    whole_block: bool = False  # it has no stages, and its tunables are params.block
    from_file: bool = False
    traceable: bool = False  # it is plain PyTorch on the parameters themselves, which torch.compile may look into

    # What a stage compiles. Neither may need a GPU.
    cuda_units: Callable[[str, Spec], Sequence[CudaUnit]] = lambda stage, spec: ()
    triton_kernels: Callable[[str, Spec, ForwardContext], Sequence[Any]] = lambda stage, spec, context: ()
    paged_units: Callable[[Spec, str | None], Sequence[CudaUnit]] = lambda spec, kv_dtype: ()  # built on first use
    kernel_stages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where one source serves several

    def sees(self, names: Iterable[str], spec: Spec) -> Spec:
        """Without kernels for a quantised precision, it still runs the steps that stay in 16 bits."""
        return spec if spec.precision in self.precisions else replace(spec, precision=spec.precision.of(names))

    def __deepcopy__(self, memo: object) -> Impl:
        """A copied block shares it, since it holds loaded libraries."""
        return self


@dataclass(frozen=True)
class ImplGroup:
    """Implementations that are named `group.member`. Listing them imports no PyTorch."""

    members: Sequence[str]
    load: Callable[[str], Impl]
    starter: Callable[[str, str], str]  # a member's kernel for a stage, as one CUDA file


def require_tunables(stage: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            offer = f"It has {', '.join(known)}." if known else "It has none, so leave it out."
            raise UsageError(f"params.{stage}.{name} is not a tunable of the kernel that runs {stage}. {offer}")
