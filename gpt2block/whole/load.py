"""A whole GPT-2 with its vocabulary, from what `model=` names."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor
from transformers.models.gpt2.configuration_gpt2 import GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2LMHeadModel

from gpt2block.job import Model, Refusal
from gpt2block.models.blocks import random_block
from gpt2block.models.checkpoint import EMBEDDINGS, Checkpoint
from gpt2block.models.config import read_config
from gpt2block.models.files import BPE_FILES, TOKENIZER, folder_of
from gpt2block.models.hub import pretrained_tokenizer
from gpt2block.models.load import read_block
from gpt2block.models.tokens import GPT2_VOCABULARY, PADDED_VOCABULARY, TEXT

log = logging.getLogger(__name__)

HFModel = Any  # a GPT2LMHeadModel: transformers is not type-checked
LAYERS, POSITIONS = 12, 1024  # of a random model, as in GPT-2
EMBEDDING_DEVIATION = 0.1  # small beside what the blocks add, or the tied head would only ever repeat its input


def load_model(model: Model, generator: torch.Generator) -> HFModel:
    """In fp32, on the generator's device, and ready for inference."""
    blocks, outer = (
        random_parts(model, generator) if model.folder is None else saved_parts(model, model.folder, generator.device)
    )
    sizes = {"n_layer": len(blocks), "vocab_size": len(outer["wte.weight"]), "n_positions": len(outer["wpe.weight"])}
    config = GPT2Config(
        **asdict(model.architecture), **sizes, bos_token_id=None, eos_token_id=None, attn_implementation="sdpa"
    )
    with torch.device("meta"):
        whole = GPT2LMHeadModel(config)
    inner = {f"h.{layer}.{name}": p for layer, block in enumerate(blocks) for name, p in block.state_dict().items()}
    whole.transformer.load_state_dict(outer | inner, assign=True)
    whole.lm_head.weight = whole.transformer.wte.weight
    return whole.eval().requires_grad_(False)


def random_parts(model: Model, generator: torch.Generator) -> tuple[list[Any], dict[str, Tensor]]:
    def normal(mean: float, deviation: float, *rows: int) -> Tensor:
        tensor = torch.empty(*rows, model.architecture.n_embd, device=generator.device)
        return tensor.normal_(mean, deviation, generator=generator)

    return [random_block(model, generator, output_gain=0.5) for _ in range(LAYERS)], {
        "wte.weight": normal(0, EMBEDDING_DEVIATION, GPT2_VOCABULARY),
        "wpe.weight": normal(0, 1, POSITIONS),
        "ln_f.weight": normal(1, 0.2),
        "ln_f.bias": normal(0, 0.1),
    }


def saved_parts(model: Model, path: Path, device: torch.device) -> tuple[list[Any], dict[str, Tensor]]:
    checkpoint, width = Checkpoint(model.name, path), model.architecture.n_embd
    config = read_config(model.name, folder_of(path))
    if config.get("tie_word_embeddings") is False:
        raise Refusal(
            f"model={model.name} sets tie_word_embeddings=false, and only a head that shares wte is read here. "
            "Load it with transformers, and use gpt2block.patch."
        )
    outer = {key: checkpoint.tensor(key, (None, width)) for key in EMBEDDINGS}
    outer["ln_f.weight"] = checkpoint.tensor("ln_f.weight", (width,))
    outer["ln_f.bias"] = checkpoint.tensor("ln_f.bias", (width,)) if checkpoint.has_biases else torch.zeros(width)
    layers = range(config.get("n_layer", checkpoint.layers[-1] + 1))
    blocks = [read_block(checkpoint, model, layer, device) for layer in layers]
    return blocks, {key: tensor.to(device, torch.float32, copy=True) for key, tensor in outer.items()}


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]

    def bundled_text(self) -> list[int]:
        return self.encode(TEXT.read_text(encoding="utf-8"))


def load_vocabulary(model: Model, size: int) -> Vocabulary:
    """The model's tokenizer, else GPT-2's if the size is that one's, else a stand-in."""
    if not (paths := [str(file) for file in tokenizer_files(model, size)]):
        log.warning(
            "%s has no tokenizer, so a text's bytes stand for tokens, and tokens are shown as numbers.", model.name
        )
        return Vocabulary(
            lambda text: [byte % size for byte in text.encode()], lambda ids: "".join(f" {i}" for i in ids)
        )
    try:
        tokenizer = Tokenizer.from_file(*paths) if len(paths) == 1 else ByteLevelBPETokenizer.from_file(*paths)
    except Exception as error:  # the library raises no narrower type
        raise Refusal(
            f"model={model.name} has a tokenizer that cannot be read ({error}). Replace or remove it."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text).ids
        if max(ids, default=0) >= size:
            raise Refusal(
                f"model={model.name} has {size} embeddings, too few for its tokenizer. Replace or remove that."
            )
        return ids

    return Vocabulary(encode, lambda ids: tokenizer.decode(list(ids), skip_special_tokens=False))


def tokenizer_files(model: Model, size: int) -> list[Path]:
    for names in ((TOKENIZER,), BPE_FILES):
        files = [folder_of(model.folder) / name for name in names] if model.folder else []
        if files and all(file.is_file() for file in files):
            return files
    standard = GPT2_VOCABULARY <= size <= PADDED_VOCABULARY and pretrained_tokenizer()
    return [standard] if standard else []
