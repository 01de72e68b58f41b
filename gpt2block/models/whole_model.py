"""A whole language model with its vocabulary, from what `model=` names."""

import logging
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.families import by_model_type
from gpt2block.models.blocks import GPT2_VOCABULARY, Vocabulary, find_vocabulary, new_config, random_block, read_block
from gpt2block.models.checkpoints.config import read_config
from gpt2block.models.checkpoints.files import folder_of
from gpt2block.models.checkpoints.locate import open_checkpoint
from gpt2block.models.checkpoints.tensors import HEAD
from gpt2block.results.job import Model

log = logging.getLogger(__name__)

HFModel = Any  # a GPT2LMHeadModel or the like: transformers is not type-checked
Parts = tuple[list[Any], dict[str, Tensor]]  # the blocks, and the other tensors by their keys in the body
LAYERS, POSITIONS = Model.depth, 1024  # of a random model, as in GPT-2
EMBEDDING_DEVIATION = 0.1  # small beside what the blocks add, or the tied head would only ever repeat its input


def load_model(model: Model, generator: torch.Generator, dtype: torch.dtype = torch.float32) -> HFModel:
    """On the generator's device, and ready for inference."""
    family, layout, device = model.family, model.family.layout, generator.device
    blocks, outer = saved_parts(model, device) if model.folder else random_parts(model, generator)
    head = outer.pop(HEAD, None)
    sizes = {"num_hidden_layers": len(blocks), "vocab_size": len(outer[f"{layout.embeddings}.weight"])}
    if layout.positions:
        sizes["max_position_embeddings"] = len(outer[f"{layout.positions}.weight"])
    config = new_config(model, **sizes, tie_word_embeddings=head is None, bos_token_id=None, eos_token_id=None)
    with torch.device("meta"):
        whole = family.hf_classes(model.architecture.model_type).language_model(config)
    body = getattr(whole, layout.body)
    for layer, block in enumerate(blocks):
        outer |= block.state_dict(prefix=f"{layout.blocks}.{layer}.")
    body.load_state_dict(outer, assign=True)
    for name, make in family.shared.items():
        setattr(body, name, make(blocks_of(whole)[0]))
    whole.lm_head.weight = getattr(body, layout.embeddings).weight if head is None else torch.nn.Parameter(head)
    return converted(whole, dtype).eval().requires_grad_(False)


def blocks_of(whole: HFModel) -> Any:
    layout = by_model_type()[whole.config.model_type].layout
    return whole.get_submodule(f"{layout.body}.{layout.blocks}")


def converted(whole: HFModel, dtype: torch.dtype) -> HFModel:
    """In place. Unlike `.to`, it leaves RoPE's frequencies in fp32, as `from_pretrained` does."""
    for parameter in whole.parameters():
        parameter.data = parameter.data.to(dtype)
    return whole


def norm_keys(model: Model) -> list[str]:
    """The last norm is of the kind that the blocks have."""
    family = model.family
    return [f"{family.layout.norm}.{key.rpartition('.')[2]}" for key in family.parameters["ln_1"]]


def random_parts(model: Model, generator: torch.Generator) -> Parts:
    def normal(mean: float, deviation: float, *rows: int) -> Tensor:
        tensor = torch.empty(*rows, model.hparams.width, device=generator.device)
        return tensor.normal_(mean, deviation, generator=generator)

    layout = model.family.layout
    blocks = [random_block(model, generator, output_gain=0.5) for _ in range(LAYERS)]
    outer = {f"{layout.embeddings}.weight": normal(0, EMBEDDING_DEVIATION, GPT2_VOCABULARY)}
    if layout.positions:
        outer[f"{layout.positions}.weight"] = normal(0, 1, POSITIONS)
    return blocks, outer | {key: normal(0, 0.1) if key.endswith("bias") else normal(1, 0.2) for key in norm_keys(model)}


def saved_parts(model: Model, device: torch.device) -> Parts:
    assert model.folder
    checkpoint, layout, width = open_checkpoint(model), model.family.layout, model.hparams.width
    config = read_config(model.name, folder_of(model.folder))
    tables = [f"{name}.weight" for name in (layout.embeddings, layout.positions) if name]
    if not config.get("tie_word_embeddings", checkpoint.ties_head):
        if checkpoint.ties_head:
            raise UsageError(
                f"model={model.name} sets tie_word_embeddings=false, and only a head that shares {layout.embeddings} "
                "is read here. Load it with transformers, and use gpt2block.patch."
            )
        tables.append(HEAD)
    outer = {key: checkpoint.tensor(key, (None, width)) for key in tables}
    for key in norm_keys(model):
        is_absent = key.endswith("bias") and not checkpoint.has_biases
        outer[key] = torch.zeros(width) if is_absent else checkpoint.tensor(key, (width,))
    layers = range(config.get("num_hidden_layers") or config.get("n_layer", checkpoint.layers[-1] + 1))
    blocks = [read_block(checkpoint, model, layer, device) for layer in layers]
    return blocks, {key: tensor.to(device, torch.float32, copy=True) for key, tensor in outer.items()}


def load_vocabulary(model: Model, size: int) -> Vocabulary:
    """The model's tokenizer, else GPT-2's if the size is that one's, else a stand-in."""
    if vocabulary := find_vocabulary(model, size):
        return vocabulary
    log.warning("%s has no tokenizer, so a text's bytes stand for tokens, and tokens are shown as numbers.", model.name)
    return Vocabulary(lambda text: [byte % size for byte in text.encode()], lambda ids: "".join(f" {i}" for i in ids))
