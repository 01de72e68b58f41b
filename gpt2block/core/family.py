"""A family is one architecture of block: what its steps compute, and with which of Hugging Face's parameters.

Every family has the same six steps, and five stage keys choose their kernels. A fusion's key chooses one kernel for two
neighbouring steps.

    x → ln_1 → qkv → attention → proj (+x) → ln_2 → mlp (+residual) → y
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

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
ACTIVATIONS = ("x", "q", "k", "v", "residual")  # a stage function's other tensors are weights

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


def fusion(function: str, first: Signature, second: Signature, prefixes: tuple[str, str]) -> Signature:
    """It takes the first stage's arguments, and then the second's other than `x`. `prefixes` go before their weights.

    A norm's input is the residual, so a fusion that starts with one is not given that twice.
    """
    starts_on_residual = "x" in first.tensors and not first.adds_residual
    dropped = ("x", "residual") if starts_on_residual else ("x",)
    tensors: dict[str, str] = {}
    order = []
    for stage, prefix, left_out in ((first, prefixes[0], ()), (second, prefixes[1], dropped)):
        for name in (name for name in stage.arguments if name not in left_out):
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
    def hparams(self) -> Hyperparameters: ...


@dataclass(frozen=True)
class HFClasses:
    config: type
    model: type
    block: Any
    layers: Mapping[str, type]  # what a block's submodules must be for the kernels to stand for them
    eager_attention: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # Hugging Face's model_type
    architecture: type[Architecture]
    signatures: Mapping[str, Signature]  # by stage, for BLOCK, and for each fusion that the family has
    parameters: Mapping[str, tuple[str, ...]]  # by step: its weights' keys in the block's state dict
    attention: str  # the block's attribute that holds its attention module
    blocks: str  # the model's attribute that holds its blocks
    hf_classes: Callable[[], HFClasses]  # imports transformers
    read_hparams: Callable[[HFBlock], Hyperparameters]  # raises Unsupported for an option that no stage has
    randomise: Callable[[HFBlock, Any, float], None]  # with a torch.Generator, and a gain for what joins the residual
    reference: Callable[[HFBlock], Mapping[str, Callable[[Any, Any], Any]]]  # by step and for BLOCK: (x, cache) → y

    @property
    def children(self) -> tuple[str, ...]:
        """The block's submodules."""
        return tuple(dict.fromkeys(key.partition(".")[0] for keys in self.parameters.values() for key in keys))

    def signature(self, key: str) -> Signature:
        if key not in self.signatures:
            raise Unsupported(f"{self.name} blocks have no {key}. Swap single stages, as in mlp=FILE.")
        return self.signatures[key]

    def weight_shapes(self, step: str, hparams: Hyperparameters) -> list[tuple[int, ...]]:
        tensors = self.signatures[stage_of(step)].tensors
        return [tuple(map(hparams.size, shape.split())) for name, shape in tensors.items() if name not in ACTIVATIONS]

    def input_features(self, step: str, hparams: Hyperparameters) -> int:
        if step == "attention":
            return hparams.qkv_width
        return hparams.size(self.signatures[stage_of(step)].tensors["x"].split()[-1])
