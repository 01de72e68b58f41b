"""A GPT-2 transformer block whose stages can be swapped. `from_hf` is the whole Python interface."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpt2block.block import from_hf

__all__ = ["from_hf"]


def __getattr__(name: str) -> Any:
    """Imports PyTorch on first use, so that importing the package stays quick."""
    if name == "from_hf":
        from gpt2block.block import from_hf

        return from_hf
    raise AttributeError(f"module 'gpt2block' has no attribute {name!r}")
