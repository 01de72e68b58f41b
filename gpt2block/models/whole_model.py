"""A whole GPT-2 with its vocabulary, from what `model=` names."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from gpt2block.core.errors import UsageError
from gpt2block.models.blocks import GPT2_VOCABULARY, Vocabulary, find_vocabulary, random_block, read_block
from gpt2block.models.checkpoints.config import read_config
from gpt2block.models.checkpoints.files import folder_of
from gpt2block.models.checkpoints.reader import EMBEDDINGS, CheckpointReader
from gpt2block.results.job import Model

log = logging.getLogger(__name__)

HFModel = Any  # a GPT2LMHeadModel: transformers is not type-checked
LAYERS, POSITIONS = Model.depth, 1024  # of a random model, as in GPT-2
EMBEDDING_DEVIATION = 0.1  # small beside what the blocks add, or the tied head would only ever repeat its input


def load_model(model: Model, generator: torch.Generator) -> HFModel:
    """In fp32, on the generator's device, and ready for inference."""
    device = generator.device
    blocks, outer = saved_parts(model, model.folder, device) if model.folder else random_parts(model, generator)
    sizes = {"n_layer": len(blocks), "vocab_size": len(outer["wte.weight"]), "n_positions": len(outer["wpe.weight"])}
    settings = asdict(model.architecture) | sizes
    config = GPT2Config(**settings, bos_token_id=None, eos_token_id=None, attn_implementation="sdpa")
    with torch.device("meta"):
        whole = GPT2LMHeadModel(config)
    inner = {f"h.{layer}.{name}": p for layer, block in enumerate(blocks) for name, p in block.state_dict().items()}
    whole.transformer.load_state_dict(outer | inner, assign=True)
    whole.lm_head.weight = whole.transformer.wte.weight
    return whole.eval().requires_grad_(False)


def random_parts(model: Model, generator: torch.Generator) -> tuple[list[Any], dict[str, Tensor]]:
    def normal(mean: float, deviation: float, *rows: int) -> Tensor:
        tensor = torch.empty(*rows, model.hparams.width, device=generator.device)
        return tensor.normal_(mean, deviation, generator=generator)

    return [random_block(model, generator, output_gain=0.5) for _ in range(LAYERS)], {
        "wte.weight": normal(0, EMBEDDING_DEVIATION, GPT2_VOCABULARY),
        "wpe.weight": normal(0, 1, POSITIONS),
        "ln_f.weight": normal(1, 0.2),
        "ln_f.bias": normal(0, 0.1),
    }


def saved_parts(model: Model, path: Path, device: torch.device) -> tuple[list[Any], dict[str, Tensor]]:
    checkpoint = CheckpointReader(model.name, path)
    width = model.hparams.width
    config = read_config(model.name, folder_of(path))
    if config.get("tie_word_embeddings") is False:
        raise UsageError(
            f"model={model.name} sets tie_word_embeddings=false, and only a head that shares wte is read here. "
            "Load it with transformers, and use gpt2block.patch."
        )
    outer = {key: checkpoint.tensor(key, (None, width)) for key in EMBEDDINGS}
    outer["ln_f.weight"] = checkpoint.tensor("ln_f.weight", (width,))
    outer["ln_f.bias"] = checkpoint.tensor("ln_f.bias", (width,)) if checkpoint.has_biases else torch.zeros(width)
    layers = range(config.get("n_layer", checkpoint.layers[-1] + 1))
    blocks = [read_block(checkpoint, model, layer, device) for layer in layers]
    return blocks, {key: tensor.to(device, torch.float32, copy=True) for key, tensor in outer.items()}


def load_vocabulary(model: Model, size: int) -> Vocabulary:
    """The model's tokenizer, else GPT-2's if the size is that one's, else a stand-in."""
    if vocabulary := find_vocabulary(model, size):
        return vocabulary
    log.warning("%s has no tokenizer, so a text's bytes stand for tokens, and tokens are shown as numbers.", model.name)
    return Vocabulary(lambda text: [byte % size for byte in text.encode()], lambda ids: "".join(f" {i}" for i in ids))
