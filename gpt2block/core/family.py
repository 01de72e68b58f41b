"""A family is one architecture of block: what its steps compute, and with which of Hugging Face's parameters.

Every family has the same six steps, and five stage keys choose their kernels. A fusion's key chooses one kernel for two
neighbouring steps.

    x → ln_1 → qkv → attention → proj (+x) → ln_2 → mlp (+residual) → y
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from gpt2block.core.errors import Unsupported

STAGES = ("layernorm", "qkv", "attention", "proj", "mlp")
STEPS = ("ln_1", "qkv", "attention", "proj", "ln_2", "mlp")
FUSIONS = {  # the steps of each
    "layernorm+qkv": ("ln_1", "qkv"),
    "attention+proj": ("attention", "proj"),
    "proj+layernorm": ("proj", "ln_2"),
    "layernorm+mlp": ("ln_2", "mlp"),
}
SWAPS = (*STAGES, *FUSIONS)  # the keys that put a kernel into an implementation
BLOCK = "block"  # in place of a stage, for a user's file that runs them all
PAGED = "paged_attention"  # the function that reads a paged cache, in any family
ACTIVATIONS = ("x", "q", "k", "v", "residual", "positions")  # a stage function's other tensors are weights
SHARED = "_gpt2block_shared"  # a block's attribute: by name, the modules of its model that `Family.shared` lists

HFBlock = Any  # transformers is not type-checked


def stage_of(step: str) -> str:
    return "layernorm" if step in ("ln_1", "ln_2") else step


def stages_of(steps: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(stage_of, steps))


def spans_of(key: str) -> tuple[tuple[str, ...], ...]:
    """The steps of each call of the function for a stage, a fusion or the block."""
    if key in STAGES:
        return tuple((step,) for step in STEPS if stage_of(step) == key)
    return (STEPS if key == BLOCK else FUSIONS[key],)


def first_step(key: str) -> str:
    return spans_of(key)[0][0]


def joined(stages: Iterable[str]) -> str:
    """As NVTX ranges and `failed_stage` name several stages: `layernorm+qkv`."""
    return "+".join(dict.fromkeys(stages))


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # the MLP's width
    eps: float
    scale: float  # of the attention scores
    rope_scale: float = 1.0  # of RoPE's cosines and sines
    lacks: tuple[str, ...] = ()  # those of the family's optional parameters that the block does not have

    @property
    def group(self) -> int:
        """How many query heads read one KV head."""
        return self.heads // self.kv_heads

    @property
    def frequencies(self) -> int:
        return self.head_dim // 2

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.attention_width + 2 * self.kv_width

    def size(self, term: str) -> int:
        """Of one dimension of a `Signature`'s shape, such as `inner` or `3*width`."""
        factor, _, name = term.rpartition("*")
        return int(factor or 1) * int(getattr(self, name))


@dataclass(frozen=True)
class Signature:
    """What the function of a stage or a fusion takes and gives. Shapes are in the names of `Hyperparameters`."""

    function: str  # its name in Python and in C
    tensors: Mapping[str, str]
    result: str
    scalars: Mapping[str, type] = field(default_factory=dict)  # each is the field of `Spec` that has its name
    order: tuple[str, ...] = ()  # of the arguments, unless the tensors come first
    returns_residual: bool = False  # it gives a pair: the result, and the new residual

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.order or (*self.tensors, *self.scalars)

    @property
    def adds_residual(self) -> bool:
        return "residual" in self.tensors


def fusion(function: str, first: Signature, second: Signature, prefixes: tuple[str, str] = ("", "")) -> Signature:
    """It takes the first stage's arguments, and then the second's other than `x`. `prefixes` go before their weights.

    A norm's input is the residual, so a fusion that starts with one is not given that twice. Nor is a scalar.
    """
    starts_on_residual = "x" in first.tensors and not first.adds_residual
    dropped = ("x", "residual") if starts_on_residual else ("x",)
    tensors: dict[str, str] = {}
    order: list[str] = []
    for stage, prefix, left_out in ((first, prefixes[0], ()), (second, prefixes[1], dropped)):
        for name in (name for name in stage.arguments if name not in (*left_out, *{*order} & {*stage.scalars})):
            order.append(name if name in (*ACTIVATIONS, *stage.scalars) else prefix + name)
            if name in stage.tensors:
                tensors[order[-1]] = stage.tensors[name]
    scalars = {**first.scalars, **second.scalars}
    return Signature(function, tensors, second.result, scalars, tuple(order), returns_residual=first.adds_residual)


class Architecture(Protocol):
    """A frozen dataclass of the entries of `config.json` that decide what a block computes. `result.json` holds it."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    family: ClassVar[str]

    @property
    def model_type(self) -> str: ...

    @property
    def hparams(self) -> Hyperparameters: ...


def linear_layers(block: HFBlock) -> list[Any]:
    return [module for module in block.modules() if any(p.dim() == 2 for p in module.parameters(recurse=False))]


class Sizes(NamedTuple):
    """Of a random model. The family chooses those that are None."""

    width: int
    heads: int
    kv_heads: int | None = None
    head_dim: int | None = None
    inner: int | None = None


@dataclass(frozen=True)
class HFClasses:
    config: Any
    model: type
    language_model: type
    block: Any
    norm: type
    layers: Mapping[str, type]  # what a block's submodules must be for the kernels to stand for them
    eager_attention: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class ModelLayout:
    """The attributes under which Hugging Face keeps the parts of a model."""

    body: str  # of the language model. The others are the body's
    embeddings: str
    positions: str | None = None  # learned ones
    dropout: str | None = None
    blocks: str
    norm: str


class BlockCall(NamedTuple):
    """What Hugging Face's code is given besides the hidden state."""

    cache: Any = None
    mask: Any = None
    positions: Any = None  # (batch or 1, seq). None counts from 0


HFStep = Callable[[Any, BlockCall], Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # Hugging Face's
    architecture: type[Architecture]
    sized: Callable[[str, Sizes], Architecture]  # for a model type
    read_config: Callable[[Mapping[str, Any]], Architecture]  # raises Unsupported, or msgspec's ValidationError
    signatures: Mapping[str, Signature]  # by stage, for BLOCK, and for each fusion that the family has
    c_args: Any = None  # the ctypes struct that all its C functions take, whose fields are named as their arguments
    parameters: Mapping[str, tuple[str, ...]]  # by step: its weights' keys in the block's state dict, or in `shared`
    shared: Mapping[str, Callable[[HFBlock], Any]] = field(default_factory=dict)  # the model's modules, in fp32
    attention: str  # the block's attribute that holds its attention module
    activation: str  # the MLP's, as messages name it
    layout: ModelLayout
    hf_classes: Callable[[str], HFClasses]  # for a model type. Imports transformers
    read_hparams: Callable[[HFBlock], Hyperparameters]  # raises Unsupported for an option that no stage has
    stock: Callable[[HFBlock], HFStep]  # the block's own forward, even once it is patched
    reference: Callable[[HFBlock], Mapping[str, HFStep]]  # by step
    randomise: Callable[[HFBlock, Any, float], None]  # with a torch.Generator, and a gain for what joins the residual
    linearise: Callable[[HFBlock], None] = lambda block: None  # leaves the qkv step nothing but its linear layers
    random_mean: float = 0  # of random inputs, in standard deviations

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.architecture.__module__}:FAMILY",)

    @property
    def children(self) -> tuple[str, ...]:
        """The block's submodules."""
        owners = (key.partition(".")[0] for keys in self.parameters.values() for key in keys)
        return tuple(name for name in dict.fromkeys(owners) if name not in self.shared)

    @property
    def takes_positions(self) -> bool:
        return "positions" in self.signatures["qkv"].tensors

    def config_of(self, block: HFBlock) -> Any:
        return getattr(block, self.attention).config

    def classes_of(self, block: HFBlock) -> HFClasses:
        return self.hf_classes(self.config_of(block).model_type)

    def is_shared(self, key: str) -> bool:
        return key.partition(".")[0] in self.shared

    def signature(self, key: str) -> Signature:
        if key not in self.signatures:
            raise Unsupported(f"{self.name} blocks have no {key}. Swap single stages, as in mlp=FILE.")
        return self.signatures[key]

    def weight_names(self, step: str) -> list[str]:
        """As the stage function's arguments are named."""
        return [name for name in self.signatures[stage_of(step)].tensors if name not in ACTIVATIONS]

    def weight_shapes(self, step: str, hparams: Hyperparameters) -> dict[str, tuple[int, ...]]:
        """By key, of those that the block has."""
        tensors = self.signatures[stage_of(step)].tensors
        pairs = zip(self.parameters[step], self.weight_names(step), strict=True)
        return {key: tuple(map(hparams.size, tensors[name].split())) for key, name in pairs if key not in hparams.lacks}

    def input_features(self, step: str, hparams: Hyperparameters) -> int:
        if step == "attention":
            return hparams.qkv_width
        return hparams.size(self.signatures[stage_of(step)].tensors["x"].split()[-1])
