"""What the exported solution.py has in place of native/triton_launch.py's functions, which need the project."""

from typing import Any

import torch

from gpt2block.native.triton_launch import INTERPRETER, Card, installed_card


def card_of(device: torch.device) -> Card:
    return installed_card(device) if device.type == "cuda" else INTERPRETER


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    kernel[grid](*args, **keywords)
