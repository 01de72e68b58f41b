"""A transformer block whose stages can be swapped. The names in `__all__` are public, and nothing else is."""

import importlib
from typing import TYPE_CHECKING, Any

from gpt2block.core.errors import Unsupported

if TYPE_CHECKING:
    from gpt2block import ops
    from gpt2block.cli.in_process import run
    from gpt2block.core.block import Block
    from gpt2block.models.from_hf import from_hf
    from gpt2block.models.patching import patch, unpatch

__all__ = ["Block", "Unsupported", "from_hf", "ops", "patch", "run", "unpatch"]
_MODULES = {
    "Block": "core.block",
    "from_hf": "models.from_hf",
    "patch": "models.patching",
    "run": "cli.in_process",
    "unpatch": "models.patching",
}


def __getattr__(name: str) -> Any:
    """Imports PyTorch on first use, so that importing the package stays quick."""
    if name == "ops":
        return importlib.import_module("gpt2block.ops")
    if name in _MODULES:
        return getattr(importlib.import_module(f"gpt2block.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'gpt2block' has no attribute {name!r}")
