"""What a worker is asked to do: plain data that can be pickled. Importing this does not import PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt2block.own.files import BLOCK, KernelFile


class Refusal(ValueError):
    """The run cannot start. The message says what was found, what was expected and what to type."""


@dataclass(frozen=True)
class Peak:
    """A card's ceilings for one operand type."""

    tflops: float
    gb_per_s: float


@dataclass(frozen=True)
class Card:
    name: str
    arch: int  # compute capability as in sm_90
    ordinal: int  # among the visible cards, in PCI order
    uuid: str


@dataclass(frozen=True)
class Architecture:
    """The entries of a GPT-2 `config.json` that decide what a block computes, under Hugging Face's names."""

    n_embd: int = 768
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @property
    def inner(self) -> int:
        return self.n_inner or 4 * self.n_embd


@dataclass(frozen=True)
class Model:
    name: str  # safe to share: a hub name, the last part of a path, or "random"
    architecture: Architecture
    layer: int = 0
    folder: Path | None = None  # None for random weights
    gelu_substituted: bool = False  # trained with the erf GELU, and run with the tanh one
    depth: int = 12  # the blocks of the whole model


@dataclass(frozen=True)
class Case:
    batch: int
    seq: int
    causal: bool
    dtype: str
    matmul: str
    context: int = 0  # cached positions before the `seq` new tokens. With none, the block gets no cache
    repack: bool = False  # every timed call converts the weights again

    @property
    def precision(self) -> str:
        return self.dtype if self.matmul == self.dtype else f"{self.dtype} with {self.matmul} products"

    def shape(self, width: int) -> str:
        cached = f" after {self.context} cached" * bool(self.context)
        return f"batch {self.batch} × seq {self.seq} × width {width}{cached}"

    def title(self, width: int) -> str:
        mask = "causal" if self.causal else "not causal"
        return f"{self.shape(width)}, {self.precision}, {mask}" + ", repacked in every call" * self.repack


@dataclass(frozen=True)
class Contender:
    name: str
    impl: str  # a KernelFile for a user's whole block, as a swap is for a stage
    swaps: Mapping[str, str] = field(default_factory=dict)  # by stage
    launch: str = "auto"
    params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by stage
    capturable: bool = True  # False once a CUDA graph has failed to capture it

    @property
    def files(self) -> dict[str, KernelFile]:
        """By stage, or under `block`."""
        return {key: name for key, name in {BLOCK: self.impl, **self.swaps}.items() if isinstance(name, KernelFile)}

    def options(self, matmul: str) -> dict[str, Any]:
        """For `from_hf` or `patch`."""
        return {"impl": self.impl, "matmul": matmul, "launch": self.launch, "params": self.params, **self.swaps}


@dataclass(frozen=True)
class Ablation:
    """Names of contenders. The last of `cumulative` is the subject."""

    base: str
    alone: Mapping[str, str]  # by stage: the base with that stage swapped
    cumulative: Mapping[str, str]  # by stage: with those before it swapped too


@dataclass(frozen=True)
class Job:
    contenders: tuple[Contender, ...]  # the subject first
    case: Case
    model: Model
    card: Card | None  # None for the CPU
    peak: Peak | None  # None where the ceilings are not known
    timed: bool
    seed: int
    timeout: float
    profile: str = "none"
    ablation: Ablation | None = None
    thorough: bool = False  # also try what lies beyond the case's shape
    sanitize: bool = False
    all_layers: bool = False  # verify the whole model in place of one block
