"""Makes Hugging Face blocks: empty, random, or copied from another."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.gpt2.configuration_gpt2 import GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from gpt2block.job import Model, Refusal

HFBlock = Any  # a GPT2Block: transformers is not type-checked
QKV_GAIN = 1.5  # gives scores a deviation above 2, so that attention is peaked and a wrong scale shows


def new_block(model: Model, layer: int, device: torch.device) -> HFBlock:
    if (activation := model.architecture.activation_function) not in ACT2FN:
        raise Refusal(f"model={model.name} has an unknown activation_function={activation}. GPT-2's is gelu_new.")
    config = GPT2Config(**asdict(model.architecture), attn_implementation="sdpa")
    with device:
        return GPT2Block(config, layer_idx=layer).eval().requires_grad_(False)


def random_block(model: Model, generator: torch.Generator, output_gain: float) -> HFBlock:
    """Has the non-zero biases and varied gains that Hugging Face's own initialisation lacks."""
    block = new_block(model, model.layer, generator.device)
    for norm in (block.ln_1, block.ln_2):
        norm.weight.normal_(1, 0.2, generator=generator)
        norm.bias.normal_(0, 0.5, generator=generator)
    attn, mlp = block.attn, block.mlp
    for layer, gain in ((attn.c_attn, QKV_GAIN), (attn.c_proj, output_gain), (mlp.c_fc, 1), (mlp.c_proj, output_gain)):
        layer.weight.normal_(0, gain * len(layer.weight) ** -0.5, generator=generator)
        layer.bias.normal_(0, gain * 0.5, generator=generator)
    return block


def random_input(model: Model, batch: int, seq: int, generator: torch.Generator) -> Tensor:
    return torch.randn(batch, seq, model.architecture.n_embd, generator=generator, device=generator.device)


def duplicate(block: HFBlock) -> HFBlock:
    """The same block with its weights at new addresses."""
    return copy.deepcopy(block, {id(block.attn.config): block.attn.config})


def attention_mask(like: Tensor, causal: bool) -> Tensor:
    """A bare block is causal or not depending on its attention backend, unless it is given this."""
    seq = like.shape[1]
    return like.new_full((seq, seq), torch.finfo(like.dtype).min if causal else 0).triu_(1)[None, None]
