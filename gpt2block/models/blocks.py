"""Makes Hugging Face blocks: empty, random, or copied from another."""

import copy
from dataclasses import asdict

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import HFBlock
from gpt2block.families import family_of
from gpt2block.results.job import Model


def new_block(model: Model, layer: int, device: torch.device) -> HFBlock:
    classes = model.family.hf_classes()
    config = classes.config(**asdict(model.architecture), attn_implementation="sdpa")
    try:
        with device:
            return classes.block(config, layer_idx=layer).eval().requires_grad_(False)
    except KeyError as error:
        raise UsageError(
            f"model={model.name} has an unknown activation function, {error}. Correct its config."
        ) from error


def random_block(model: Model, generator: torch.Generator, output_gain: float) -> HFBlock:
    block = new_block(model, model.layer, generator.device)
    model.family.randomise(block, generator, output_gain)
    return block


def random_input(model: Model, batch: int, seq: int, generator: torch.Generator) -> Tensor:
    return torch.randn(batch, seq, model.hparams.width, generator=generator, device=generator.device)


def duplicate(block: HFBlock) -> HFBlock:
    """The same block with its weights at new addresses."""
    config = block.get_submodule(family_of(block).attention).config
    return copy.deepcopy(block, {id(config): config})


def attention_mask(like: Tensor, causal: bool) -> Tensor:
    """A bare block is causal or not depending on its attention backend, unless it is given this."""
    seq = like.shape[1]
    return like.new_full((seq, seq), torch.finfo(like.dtype).min if causal else 0).triu_(1)[None, None]
