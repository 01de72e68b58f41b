"""Changes that make a copy of a Hugging Face block compute with a quantised format's values."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from gpt2block.core import fp8, int4
from gpt2block.core.family import HFBlock, linear_layers
from gpt2block.core.precision import Precision, torch_dtype
from gpt2block.models.blocks import duplicate
from gpt2block.results.job import Variant

Change = Callable[[HFBlock], None]


def dequantised(precision: Precision) -> tuple[Change, ...]:
    """For the right answer. A kernel is given these weights, but in FP8 may round its activations as it likes."""
    if precision.is_int4:
        return (functools.partial(round_to_int4, torch_dtype(precision.storage.name)),)
    return (round_weights,) if precision.is_fp8 else ()


def emulated(precision: Precision) -> tuple[Change, ...]:
    """For the error that Hugging Face itself would have, and for the format's."""
    return *dequantised(precision), *[round_activations] * precision.is_fp8


def changes_for(variant: Variant, precision: Precision) -> tuple[Change, ...]:
    """A baseline in 16 bits is held to the same answer. Four bits move that far, so it gets the dequantised weights."""
    return dequantised(precision) if variant.unquantised and precision.is_int4 else ()


def source_for(variant: Variant, precision: Precision, source: HFBlock) -> HFBlock:
    """`source` itself, or a copy with those changes."""
    for change in changes_for(variant, precision):
        change(source := duplicate(source))
    return source


def round_weights(block: HFBlock) -> None:
    for layer in linear_layers(block):
        weight = layer.get_parameter("weight")
        weight.data = fp8.rounded_weight(weight.data)


def round_to_int4(storage: torch.dtype, block: HFBlock) -> None:
    for layer in linear_layers(block):
        weight = layer.get_parameter("weight").data
        by_output = weight if isinstance(layer, nn.Linear) else weight.T  # GPT-2's are (in, out)
        by_output.copy_(int4.rounded_weight(by_output.to(storage)))


def round_activations(block: HFBlock) -> None:
    for layer in linear_layers(block):
        layer.register_forward_pre_hook(lambda _, inputs: fp8.rounded_rows(inputs[0]))
