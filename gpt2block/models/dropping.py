"""Frees a block's original matrices once they are packed, for a model that fits in memory only once."""

from typing import Any, NoReturn

import torch
from torch import nn

from gpt2block.core.block import Block
from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import linear_layers
from gpt2block.core.plan_keeper import DROPPED
from gpt2block.core.precision import has_linear_layers


class DroppedLayer(nn.Module):
    """What a linear layer turns into. It refuses whatever would need its matrix, of which only the shape is left."""

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(DROPPED)

    forward = _apply = _save_to_state_dict = _load_from_state_dict = __getstate__ = refuse


def require_weights(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, DroppedLayer):
            layer.refuse()


def drop_weights(block: Block) -> None:
    """Raises Unsupported, and frees nothing, if a kernel reads the originals."""
    plan = block.plan
    if span := next((span for span in plan.spans if span.reads_matrices and has_linear_layers(span.steps)), None):
        raise Unsupported(
            f"keep_weights=False needs kernels that read only their packed copy, and {span.name}'s {span.stages[-1]} "
            f"on {plan.spec.where} reads the originals. Leave keep_weights out."
        )
    layers = linear_layers(block)
    for tensor in (*plan.weights.parameters, *(layer.get_parameter("weight") for layer in layers)):
        if tensor.dim() == 2:  # the spans hold these very objects
            tensor.data = tensor.new_full((), torch.nan).expand_as(tensor)
    for layer in layers:
        layer.__class__ = DroppedLayer
    block.keeper.is_final = True
