"""What a task declares. The keys that all share are `Config`, and a task adds its own in a subclass."""

import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

from omegaconf import MISSING, OmegaConf

from gpt2block.core import registry
from gpt2block.core.fusions import canonical, identifier
from gpt2block.report.terminal.console import Terminal
from gpt2block.results import folders
from gpt2block.results.result import Result

# How a value is typed: by Hydra's rules, as a name in any case, as it stands, as a name or a file, or as several paths.
Syntax = Literal["hydra", "name", "text", "kernel", "paths"]
STAGE = "an impl, or your .py or .cu file, for that stage"
FUSION = "your .py or .cu file for those two steps as one"
PACKAGE = "gpt2block.configs"

Schema = TypeVar("Schema")
TaskConfig = TypeVar("TaskConfig", bound="Config")
Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Key:
    help: str
    syntax: Syntax = "hydra"
    least: int | None = None  # of a whole number
    section: str | None = None  # of --help, which starts at this key


def key(default: Any, help: str, syntax: Syntax = "hydra", least: int | None = None, section: str | None = None) -> Any:
    return field(default_factory=lambda: copy.copy(default), metadata={"key": Key(help, syntax, least, section)})


@dataclass
class Option:
    """Of `task`, `profile` or `impl`."""

    name: str = MISSING
    summary: str = MISSING
    variant: bool = False  # of an impl that another dispatches to, and that `vs=all` leaves out


@dataclass
class Peaks:
    card: str = MISSING  # words of the name that the driver reports; the entry that matches with the most wins
    half: float = MISSING
    tf32: float = MISSING
    fp32: float = MISSING
    memory: float = MISSING
    fp8: float | None = None


@dataclass
class Gpu:
    name: str = MISSING
    arch: int | None = None
    peaks: list[Peaks] = field(default_factory=list)


@dataclass
class Workload:
    name: str = MISSING
    batch: int = MISSING
    seq: int = MISSING
    width: int = MISSING
    dtype: str = MISSING
    causal: bool = MISSING
    context: int = 0
    page_size: int = 0
    matmul: str | None = None  # where it goes with the storage type
    repack: bool = False
    family: str = "gpt2"
    head_dim: int | None = None  # these two hold at its own width
    inner: int | None = None


@dataclass
class Config:
    """A key left as None takes its value from the workload, the card or the model."""

    impl: Option | None = key(None, "default: fused from sm_80 up, else eager", "name", section="What runs")
    layernorm: str | None = key(None, STAGE, "kernel")
    qkv: str | None = key(None, STAGE, "kernel")
    attention: str | None = key(None, STAGE, "kernel")
    proj: str | None = key(None, STAGE, "kernel")
    mlp: str | None = key(None, STAGE, "kernel")
    layernorm_qkv: str | None = key(None, FUSION, "kernel")
    attention_proj: str | None = key(None, FUSION, "kernel")
    proj_layernorm: str | None = key(None, FUSION, "kernel")
    layernorm_mlp: str | None = key(None, FUSION, "kernel")
    block: str | None = key(None, "your .py or .cu file for the whole block", "kernel")
    params: dict[str, Any] = key({}, "a kernel's tunable, typed as params.STAGE.NAME=VALUE")
    launch: str = key("auto", "auto, chain or single: whether fused runs a chain of kernels or one megakernel", "name")
    vs: list[Any] | None = key(None, "the baselines: none, all, or impls and overrides, as in 'vs=[libs,{mlp:eager}]'")

    gpu: Gpu = key(MISSING, "default: auto", "name", section="On what")
    workload: Workload = key(MISSING, "default: prefill", "name")
    batch: int | None = key(None, "overrides the workload", least=1)
    seq: int | None = key(None, "overrides the workload", least=1)
    causal: bool | None = key(None, "overrides the workload")
    context: int | None = key(None, "how many cached positions come before the seq new tokens; 0 for no cache", least=0)
    page_size: int | None = key(None, "of a paged cache: a power of two, or 0 for a dense one", least=0)
    kv_dtype: str | None = key(None, "fp8 for a paged cache in FP8; default: dtype", "name")
    padding: float = key(0.0, "0 to 1: the share of positions that are left padding, spread unevenly over the rows")
    dtype: str | None = key(None, "the storage type: bf16, fp16 or fp32", "name")
    matmul: str | None = key(
        None, "the GEMMs' operand type: dtype; also fp8 with bf16 or fp16, and tf32 or fp16 with fp32", "name"
    )
    weights: str | None = key(None, "int4 for four-bit weights in the linear layers; default: dtype", "name")
    model: str = key(MISSING, "auto, random, a hub name, a folder or a weights file", "text")
    layer: int | str | None = key(None, "which block, or all with task=verify", "name", least=0)
    family: str | None = key(None, "of a random model: gpt2, llama, or Llama's variants qwen2 and qwen3", "name")
    width: int | None = key(None, "of a random model", least=1)
    heads: int | None = key(None, "of a random model", least=1)
    kv_heads: int | None = key(None, "of a random model", least=1)
    head_dim: int | None = key(None, "of a random model", least=1)
    inner: int | None = key(None, "of a random model: the MLP's width", least=1)

    task: Option = key(MISSING, "default: bench", "name", section="How")
    profile: Option = key(MISSING, "runs after the timing; default: none", "name")
    trials: str = key("all", "all, or shape to verify at the case's own shape only", "name")
    seed: int = key(MISSING, "for random weights and inputs", least=0)
    timeout: float = key(MISSING, "seconds before a kernel counts as hung")
    out: str | None = key(None, "a new folder for result.json; default: one under profiles/runs/", "text")


def keys_of(config: type[Config]) -> dict[str, Key]:
    """As they are typed: the field `layernorm_qkv` is the key `layernorm+qkv`."""
    return {canonical(name): declared.metadata["key"] for name, declared in config.__dataclass_fields__.items()}


def value_of(config: Config, key: str) -> Any:
    return getattr(config, identifier(key))


def group_options(group: str, schema: type[Schema]) -> dict[str, Schema]:
    folder = resources.files(PACKAGE) / group
    files = sorted((file for file in folder.iterdir() if file.name.endswith(".yaml")), key=lambda file: file.name)
    texts = {file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8") for file in files}
    merged = {name: OmegaConf.merge(schema, OmegaConf.create(text)) for name, text in texts.items()}
    return {name: cast(Schema, OmegaConf.to_object(option)) for name, option in merged.items()}


def impl_options() -> dict[str, Option]:
    """Those of the registry, and then the modules that a user has added, each with its file if it has one."""
    registered = {name: Option(name, entry.summary, entry.backend) for name, entry in registry.IMPLS.items()}
    added = {name: Option(name, "added to impls/") for name in registry.names() if name not in registered}
    return registered | added | group_options("impl", Option)


@dataclass(frozen=True)
class Outcome:
    status: int
    result: Result | None = None  # for a sweep's table, and for a report
    written: tuple[Path, ...] = ()
    faults: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Task(Generic[TaskConfig, Prepared]):
    summary: str
    config: type[TaskConfig]  # the fields that it adds to `Config` are the task's own keys
    run: Callable[[Prepared, Path, Terminal], Outcome]  # prints its tables
    prepare: Callable[[TaskConfig], Any] = lambda config: config  # for `run`. A sweep prepares every job first
    folder: Callable[[str | None, int, bool], AbstractContextManager[list[Path]]] = folders.claimed  # from `out`

    takes: tuple[str, ...] = ()  # keys and settings that are refused by every task that does not list them
    refuses: tuple[str, ...] = ()  # shared keys that it would have to ignore
    implied: tuple[str, ...] = ()  # settings of those that hold anyway
    because: str = ""  # why it refuses them, as in "keeps to the challenge's rules"
    sweeps: bool = False
    launches: bool = False  # it prepares a `Job`, which a launcher can run elsewhere
    examples: Mapping[str, str] = field(default_factory=dict)  # arguments, and what they do

    @property
    def own_keys(self) -> dict[str, Key]:
        shared = keys_of(Config)
        return {name: key for name, key in keys_of(self.config).items() if name not in shared}


def shared_keys_but(*kept: str) -> tuple[str, ...]:
    return tuple(name for name in keys_of(Config) if name not in ("task", "gpu", "seed", "timeout", "out", *kept))


def program() -> str:
    """As the user typed it, for the commands that a message suggests."""
    return "python run.py" if Path(sys.argv[0]).name == "run.py" else "gpt2block"
