"""The block that a job runs, and its input."""

import logging

import torch
from torch import Tensor

from gpt2block.core.family import HFBlock
from gpt2block.models.blocks import attention_mask, new_block, random_block, random_input
from gpt2block.models.checkpoints.files import folder_of
from gpt2block.models.checkpoints.reader import EMBEDDINGS, CheckpointReader
from gpt2block.models.tokens import input_tokens
from gpt2block.results.job import Model
from gpt2block.results.result import Input

log = logging.getLogger(__name__)

WINDOW = 1024  # tokens
STRIDE = 389  # tokens between the starts of windows: a prime, so that no two rows are alike
TOKENS_AT_ONCE = 8192


def load(model: Model, batch: int, seq: int, generator: torch.Generator) -> tuple[HFBlock, Tensor, Input]:
    """Both in fp32 on the generator's device, and what the input was made from. Reads no later layer."""
    if model.folder is None:
        return random_block(model, generator, output_gain=0.5), random_input(model, batch, seq, generator), "random"
    checkpoint = CheckpointReader(model.name, model.folder)
    device, width = generator.device, model.hparams.width
    chosen = read_block(checkpoint, model, model.layer, device)
    if not checkpoint.has_biases:
        log.warning("%s has no biases, so the block's are zero.", model.name)
    if not checkpoint.has_embeddings:
        log.warning("%s has no embeddings, so the input is random normal values, not a hidden state.", model.name)
        return chosen, random_input(model, batch, seq, generator), "random"
    words, positions = (checkpoint.tensor(key, (None, width)) for key in EMBEDDINGS)
    window = min(seq, WINDOW, len(positions))
    tokens, origin = input_tokens(model.name, folder_of(model.folder), len(words), generator)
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
