"""Removes what users' files have left in a process that goes on to run others, or says why it cannot."""

import builtins
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gpt2block.core import registry
from gpt2block.native import library
from gpt2block.user_kernels import imports, python
from gpt2block.user_kernels.files import KernelFile
from gpt2block.user_kernels.load import load
from gpt2block.user_kernels.sources import OURS

FILE_MODULE = "gpt2block_file_"  # how the name of each file's module starts
INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
REGISTERS_OPERATORS = re.compile(
    r"\btorch\.library\b|\bfrom torch import .*\blibrary\b|\bTORCH_LIBRARY|\bload_library\b"
)


class Isolation:
    """Made before the files are loaded."""

    def __init__(self) -> None:
        self._names = shared_names()

    def lasting_change(self, files: Iterable[KernelFile]) -> str | None:
        """One that only a new process undoes. Call it before `unload`."""
        names = shared_names()
        for name in names.keys() | self._names.keys():
            if names.get(name, self) is not self._names.get(name, self):
                return f"{name} was assigned to"
        if any(REGISTERS_OPERATORS.search(text) for text in imports.compiled_texts()):
            return f"{' or '.join(dict.fromkeys(map(str, files)))} registers operators with PyTorch"
        return None

    def unload(self) -> list[Path]:
        """Gives the files of the modules that were imported from outside both the installation and a file's folder."""
        load.cache_clear()
        python.executed.cache_clear()
        requested = imports.requested - {OURS}
        imports.forget()
        library.forget()
        packages: dict[str, dict[str, str]] = {}
        for name, module in list(sys.modules.items()):
            if name.startswith(FILE_MODULE):
                del sys.modules[name]
            elif (package := name.partition(".")[0]) in requested:
                packages.setdefault(package, {})[name] = getattr(module, "__dict__", {}).get("__file__") or ""
        unloaded = []
        for modules in packages.values():
            files = [file for file in modules.values() if file]
            if files and all(file.endswith(".py") and not file.startswith(INSTALLED) for file in files):
                unloaded += [Path(file).absolute() for file in files]
                for name in modules:
                    del sys.modules[name]
        return unloaded


def shared_names() -> dict[str, Any]:
    """Of the namespaces that kernels, baselines and the reference all call into."""
    owners = {
        "builtins": builtins,
        "torch": torch,
        "torch.Tensor": torch.Tensor,
        "torch.nn.functional": torch.nn.functional,
        f"{registry.PACKAGE}.eager": registry.module_of("eager"),
    }
    return {f"{prefix}.{name}": value for prefix, owner in owners.items() for name, value in own_names(owner)}


def own_names(owner: object) -> Iterator[tuple[str, Any]]:
    """Without what an import, a warning or a compilation adds."""
    for name, value in vars(owner).items():
        is_added = name.startswith("__") and not (name.endswith("__") and callable(value))
        if not is_added and not issubclass(type(value), ModuleType):
            yield name, value
