"""The implementations, by name. `impls/NAME` exports each as `IMPL`, and listing them imports none."""

import importlib
import pkgutil
from dataclasses import dataclass
from types import ModuleType

from gpt2block.core.errors import Unsupported, require_choice
from gpt2block.core.impl import Impl, ImplGroup

PACKAGE = "gpt2block.impls"


@dataclass(frozen=True)
class Registration:
    """What the command line needs to know without importing PyTorch."""

    summary: str
    backend: bool = False  # another implementation dispatches to it, so `vs=all` leaves it out
    triton_on_cpu: bool = False  # it runs in Triton's interpreter there
    quantises: bool = False  # it takes matmul=fp8 and weights=int4. Any other is a baseline in 16 bits then
    traces_tiles: bool = False  # profile=tiles can look into its megakernels


IMPLS = {
    "hf": Registration("the stock Hugging Face block"),
    "eager": Registration("plain PyTorch", quantises=True),
    "libs": Registration("cuBLASLt epilogues and cuDNN or flash attention", quantises=True),
    "compile": Registration("torch.compile"),
    "triton": Registration("Triton, one stage at a time", quantises=True, triton_on_cpu=True),
    "cuda": Registration("hand-written CUDA, one stage at a time", quantises=True),
    "fused": Registration(
        "hand-written across stage boundaries", quantises=True, triton_on_cpu=True, traces_tiles=True
    ),
    "cuda_mma": Registration("cuda's mma.sync kernels, for sm_80 and up", backend=True),
    "cuda_fp32": Registration("cuda's exact fp32 kernels", backend=True),
    "fused_triton": Registration("fused's fusions in Triton", quantises=True, backend=True, triton_on_cpu=True),
}
PORTS = {  # by family and name: the implementation for that family's blocks, within `impls/_FAMILY/`
    "llama": {
        "eager": "eager.IMPL",
        "libs": "libs.IMPL",
        "compile": "compile.IMPL",
        "triton": "triton.IMPL",
        "cuda": "cuda.IMPL",
        "fused": "fused.IMPL",
        "cuda_mma": "cuda.MMA",
        "cuda_fp32": "cuda.FP32",
        "fused_triton": "triton.IMPL",
    },
}
GROUPS = ("ladder",)  # each exports an ImplGroup as `GROUP`


def default_impl(arch: int | None) -> str:
    return "fused" if arch is not None and arch >= 80 else "eager"


def names() -> list[str]:
    """With any module of plain stage functions that a user has added to `impls/`."""
    found = (module.name for module in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__))
    return sorted({*IMPLS, *(name for name in found if not name.startswith("_") and name not in GROUPS)})


def require(key: str, name: str) -> None:
    """Refuses the user's `key=name` unless it names an implementation."""
    prefix = str(name).partition(".")[0]
    if prefix not in GROUPS:
        return require_choice(key, name, names(), "or name a .py or .cu file")
    members = [f"{prefix}.{member}" for member in group(prefix).members]
    if name == prefix:
        raise Unsupported(f"{prefix} is a group of kernels. Name one, as in qkv={members[0]}, or run task={prefix}.")
    require_choice(key, name, members)


def load(name: str) -> Impl | None:
    """None for a module that is not registered."""
    prefix, _, member = name.partition(".")
    if member:
        return group(prefix).load(member)
    return module_of(name).IMPL if name in IMPLS else None


def port(name: str, family: str) -> Impl | None:
    module, _, attribute = PORTS.get(family, {}).get(name, "").partition(".")
    return getattr(module_of(f"_{family}.{module}"), attribute) if module else None


def group(name: str) -> ImplGroup:
    return module_of(name).GROUP


def module_of(name: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGE}.{name}")
