"""Hugging Face blocks to run: empty, random, copied or read from a checkpoint, with their input."""

import copy
import logging
from dataclasses import asdict

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import HFBlock
from gpt2block.families import family_of
from gpt2block.models.checkpoints.reader import EMBEDDINGS, CheckpointReader
from gpt2block.models.tokens import input_tokens
from gpt2block.results.job import Model
from gpt2block.results.result import Input

log = logging.getLogger(__name__)

WINDOW = 1024  # tokens
STRIDE = 389  # tokens between the starts of windows: a prime, so that no two rows are alike
TOKENS_AT_ONCE = 8192


def new_block(model: Model, layer: int, device: torch.device) -> HFBlock:
    classes = model.family.hf_classes()
    config = classes.config(**asdict(model.architecture), attn_implementation="sdpa")
    try:
        with device:
            return classes.block(config, layer_idx=layer).eval().requires_grad_(False)
    except KeyError as error:
        unknown = f"activation_function={error.args[0]}"
        raise UsageError(f"model={model.name} has an unknown {unknown}. Correct its config.") from error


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


def load(model: Model, batch: int, seq: int, generator: torch.Generator) -> tuple[HFBlock, Tensor, Input]:
    """Both in fp32 on the generator's device, and what the input was made from. Reads no later layer."""
    if model.folder is None:
        return random_block(model, generator, output_gain=0.5), random_input(model, batch, seq, generator), "random"
    checkpoint = CheckpointReader(model.name, model.folder)
    device = generator.device
    width = model.hparams.width
    chosen = read_block(checkpoint, model, model.layer, device)
    if not checkpoint.has_biases:
        log.warning("%s has no biases, so the block's are zero.", model.name)
    if not checkpoint.has_embeddings:
        log.warning("%s has no embeddings, so the input is random normal values, not a hidden state.", model.name)
        return chosen, random_input(model, batch, seq, generator), "random"
    words, positions = (checkpoint.tensor(key, (None, width)) for key in EMBEDDINGS)
    window = min(seq, WINDOW, len(positions))
    tokens, origin = input_tokens(model, len(words), generator)
    starts = STRIDE * torch.arange(batch * -(-seq // window))
    windows = tokens[(starts[:, None] + torch.arange(window)) % len(tokens)]
    hidden = words[windows].to(device).float() + positions[:window].to(device).float()
    mask = attention_mask(hidden, causal=True)
    for layer in range(model.layer):
        block = read_block(checkpoint, model, layer, device)
        hidden = torch.cat([block(part, attention_mask=mask) for part in hidden.split(TOKENS_AT_ONCE // window)])
    return chosen, hidden.view(batch, -1, width)[:, :seq].contiguous(), origin


def read_block(checkpoint: CheckpointReader, model: Model, layer: int, device: torch.device) -> HFBlock:
    block = new_block(model, layer, device)
    for name, parameter in block.named_parameters():
        if name.endswith(".bias") and not checkpoint.has_biases:
            parameter.zero_()
        else:
            parameter.copy_(checkpoint.tensor(f"h.{layer}.{name}", tuple(parameter.shape)))
    return block
