"""A GPT-2 transformer block whose stages can be swapped: `from_hf` for one block, `patch` and `unpatch` for a model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpt2block.block import from_hf
    from gpt2block.patching import patch, unpatch

__all__ = ["from_hf", "patch", "unpatch"]
_MODULES = {"from_hf": "block", "patch": "patching", "unpatch": "patching"}


def __getattr__(name: str) -> Any:
    """Imports PyTorch on first use, so that importing the package stays quick."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"gpt2block.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'gpt2block' has no attribute {name!r}")
