"""The types of `configs/`. A key left as None takes its value from the workload, the card or the model."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING


@dataclass
class Impl:
    name: str = MISSING  # of the module in impls/
    summary: str = MISSING
    variant: bool = False  # another implementation picks it where it fits, so `vs=all` leaves it out


@dataclass
class Task:
    name: str = MISSING
    summary: str = MISSING
    module: str | None = None  # has `run(config, program, out, err) -> int`, for a task that is not one measuring job


@dataclass
class Profile:
    name: str = MISSING
    summary: str = MISSING


@dataclass
class Peaks:
    card: str = MISSING  # words of the name that the driver reports; the entry that matches with the most wins
    half: float = MISSING
    tf32: float = MISSING
    fp32: float = MISSING
    memory: float = MISSING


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
    matmul: str | None = None  # where it goes with the storage type
    repack: bool = False


@dataclass
class Config:
    task: Task = MISSING
    profile: Profile = MISSING
    gpu: Gpu = MISSING
    workload: Workload = MISSING
    impl: Impl | None = None

    layernorm: str | None = None
    qkv: str | None = None
    attention: str | None = None
    proj: str | None = None
    mlp: str | None = None
    block: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    launch: str = "auto"
    vs: list[Any] | None = None

    batch: int | None = None
    seq: int | None = None
    context: int | None = None
    causal: bool | None = None
    dtype: str | None = None
    matmul: str | None = None

    model: str = MISSING
    layer: int | str | None = None
    width: int | None = None
    heads: int | None = None

    seed: int = MISSING
    timeout: float = MISSING
    sanitize: bool = False
    out: str | None = None
    runs: list[str] = field(default_factory=list)

    stage: str | None = None
    lang: str | None = None
    solution: str | None = None
    arch: str | None = None
    seeds: int | None = None
    prompt: str | None = None
    tokens: int | None = None
    ladder: str | None = None
