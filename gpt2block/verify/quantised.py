"""Changes that make a copy of a Hugging Face block compute with a quantised format's values."""

from collections.abc import Callable

from torch import nn

from gpt2block.core import fp8
from gpt2block.core.family import HFBlock
from gpt2block.core.precision import Precision

Change = Callable[[HFBlock], None]


def dequantised(precision: Precision) -> tuple[Change, ...]:
    """For the right answer. A kernel is given these weights, but may round its activations as it likes."""
    return (round_weights,) if precision.is_quantised else ()


def emulated(precision: Precision) -> tuple[Change, ...]:
    """For the error that Hugging Face itself would have, and for the format's."""
    return (round_weights, round_activations) if precision.is_quantised else ()


def linear_layers(block: HFBlock) -> list[nn.Module]:
    return [module for module in block.modules() if any(p.dim() == 2 for p in module.parameters(recurse=False))]


def round_weights(block: HFBlock) -> None:
    for layer in linear_layers(block):
        weight = layer.get_parameter("weight")
        weight.data = fp8.rounded_weight(weight.data)


def round_activations(block: HFBlock) -> None:
    for layer in linear_layers(block):
        layer.register_forward_pre_hook(lambda _, inputs: fp8.rounded_rows(inputs[0]))
