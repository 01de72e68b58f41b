"""What the exported solution.py has in place of impls/triton/launch.py's functions, which need the project."""

from typing import Any

import torch

from gpt2block.impls.triton.launch import INTERPRETER, Card, _installed_card


def card_of(device: torch.device) -> Card:
    return _installed_card(device) if device.type == "cuda" else INTERPRETER


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    kernel[grid](*args, **keywords)
