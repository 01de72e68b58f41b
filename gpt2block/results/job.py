"""What a worker is asked to measure: plain data that can be pickled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from gpt2block.core.family import BLOCK, Architecture, Family, Hyperparameters
from gpt2block.core.precision import Precision, find_precision
from gpt2block.core.spec import CacheFormat, Params
from gpt2block.families import find_family
from gpt2block.results.padding import padded_positions, spread
from gpt2block.user_kernels.files import Choice, KernelFile

# Told what is about to happen, and whose kernels will run: a variant's name, or None for the harness's own work.
Announce = Callable[[str, str | None], None]
Positive = Annotated[float, Meta(gt=0, lt=1e300)]
Share = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Peak:
    """A card's ceilings for one operand type."""

    tflops: Positive
    gb_per_s: Positive


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # compute capability as in sm_90
    ordinal: int  # among the visible cards, in PCI order
    uuid: str


@dataclass(frozen=True)
class Model:
    name: str  # safe to share: a hub name, the last part of a path, or "random"
    architecture: Architecture
    layer: int = 0
    folder: Path | None = None  # None for random weights
    gelu_substituted: bool = False  # trained with the erf GELU, and run with the tanh one
    depth: int = 12  # the blocks of the whole model

    @property
    def family(self) -> Family:
        return find_family(self.architecture.family)

    @property
    def hparams(self) -> Hyperparameters:
        return self.architecture.hparams


@dataclass(frozen=True)
class Case:
    batch: int
    seq: int
    causal: bool
    dtype: str
    matmul: str
    context: int = 0  # cached positions before the `seq` new tokens. With none, the block gets no cache
    repack: bool = False  # every timed call converts the weights again
    cache: str = "dense"  # its layout
    padding: Share = 0.0  # of all positions, cached ones included. With none, the block gets no `start`
    page_size: int = 0
    kv_dtype: str | None = None  # None for the storage type

    @property
    def precision(self) -> Precision:
        return find_precision(self.dtype, self.matmul)

    @property
    def cache_format(self) -> CacheFormat:
        return CacheFormat(self.cache, self.page_size, self.kv_dtype)

    def cache_of(self, variant: "Variant") -> CacheFormat:
        return CacheFormat() if variant.dense else self.cache_format

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of `Spec` that it decides, besides the precision."""
        return {"causal": self.causal, "fresh_weights": self.repack and not (self.context or self.padding)}

    @property
    def positions(self) -> int:
        """Of all rows, cached and padded ones included."""
        return self.batch * (self.context + self.seq)

    @property
    def padded_positions(self) -> int:
        return padded_positions(self.padding, self.batch, self.context + self.seq)

    @property
    def starts(self) -> tuple[int, ...]:
        """Each row's first real position, or nothing without padding."""
        return spread(self.padding, self.batch, self.context + self.seq)

    def shape(self, width: int) -> str:
        shape = f"batch {self.batch} × seq {self.seq} × width {width}"
        pages = f" in {self.kv_dtype + ' ' if self.kv_dtype else ''}pages of {self.page_size}" if self.page_size else ""
        return f"{shape} after {self.context} cached{pages}" if self.context else shape

    def title(self, width: int) -> str:
        title = f"{self.shape(width)}, {self.precision}, {'causal' if self.causal else 'not causal'}"
        if self.padding:
            title += f", padding {self.padding:g} ({self.padded_positions:,} of {self.positions:,} positions)"
        return f"{title}, repacked in every call" if self.repack else title


@dataclass(frozen=True)
class Variant:
    """One way to run the block. A job's first is its candidate, and the others are baselines."""

    name: str
    impl: Choice  # a file here runs the whole block
    swaps: Mapping[str, Choice] = field(default_factory=dict)  # by stage or fusion
    launch: str = "auto"
    params: Params = field(default_factory=dict)
    unquantised: bool = False  # a baseline that multiplies in the storage type, in a case that is quantised
    dense: bool = False  # a baseline that gets a dense cache of the storage type, in a case that is paged
    capturable: bool = True  # False once a CUDA graph has failed to capture it

    @property
    def files(self) -> dict[str, KernelFile]:
        """By stage or fusion, or under `block`."""
        choices = {BLOCK: self.impl, **self.swaps}
        return {key: choice for key, choice in choices.items() if isinstance(choice, KernelFile)}


@dataclass(frozen=True)
class Ablation:
    """Names of variants. The last of `cumulative` is the candidate."""

    base: str
    alone: dict[str, str]  # by stage: the base with that stage swapped
    cumulative: dict[str, str]  # by stage: with those before it swapped too

    @property
    def names(self) -> set[str]:
        return {self.base, *self.alone.values(), *self.cumulative.values()}


@dataclass(frozen=True, kw_only=True)
class Job:
    variants: tuple[Variant, ...]
    case: Case
    model: Model
    device: Device | None  # None for the CPU
    peak: Peak | None = None  # None where the ceilings are not known
    seed: int
    timeout: float
    timed: bool = True
    profile: str = "none"
    ablation: Ablation | None = None
    thorough: bool = False  # also try what lies beyond the case's shape
    trials: str = "all"  # or "shape", to verify at the case's own shape only
    sanitize: bool = False
    all_layers: bool = False  # verify the whole model in place of one block


def numbered(names: Sequence[str]) -> list[str]:
    """Makes them unique: a second `eager` becomes `eager #2`."""
    counts = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [name if count == 1 else f"{name} #{count}" for name, count in zip(names, counts, strict=True)]
