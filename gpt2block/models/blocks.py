"""Hugging Face blocks to run: empty, random, copied or read from a checkpoint, and the text that gives their input."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import BlockCall, HFBlock
from gpt2block.families import family_of
from gpt2block.models.checkpoints.files import BPE_FILES, TOKENIZER, folder_of
from gpt2block.models.checkpoints.hub import pretrained_tokenizer
from gpt2block.models.checkpoints.locate import open_checkpoint
from gpt2block.models.checkpoints.tensors import TensorReader
from gpt2block.results.job import Model
from gpt2block.results.result import Input

log = logging.getLogger(__name__)

TEXT = Path(__file__).with_name("text.txt")
GPT2_VOCABULARY, PADDED_VOCABULARY = 50257, 50304  # nanoGPT pads to a multiple of 64, and never looks those rows up
RANDOM_TOKENS = 4096
WINDOW = 1024  # tokens
STRIDE = 389  # tokens between the starts of windows: a prime, so that no two rows are alike
TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]

    def bundled_text(self) -> list[int]:
        return self.encode(TEXT.read_text(encoding="utf-8"))


def input_tokens(model: Model, size: int, generator: torch.Generator) -> tuple[Tensor, Input]:
    """`size` is the number of embeddings."""
    has_tokenizer = bool(own_tokenizer(model))
    if not has_tokenizer and GPT2_VOCABULARY < size <= PADDED_VOCABULARY:
        log.warning("%s has %d embeddings. The input uses the first %d, GPT-2's.", model.name, size, GPT2_VOCABULARY)
        size = GPT2_VOCABULARY
    vocabulary = find_vocabulary(model, size)
    if not has_tokenizer:
        tokens = "a text in GPT-2's tokens" if vocabulary else "random tokens"
        log.warning("%s has no tokenizer, so the input is the hidden state of %s.", model.name, tokens)
    if vocabulary:
        return torch.tensor(vocabulary.bundled_text()), "text"
    return torch.randint(size, (RANDOM_TOKENS,), generator=generator, device=generator.device).cpu(), "random tokens"


def own_tokenizer(model: Model) -> list[Path]:
    """Its files, or none."""
    if model.folder is None:
        return []
    choices = ([folder_of(model.folder) / name for name in names] for names in ((TOKENIZER,), BPE_FILES))
    return next((files for files in choices if all(file.is_file() for file in files)), [])


def find_vocabulary(model: Model, size: int) -> Vocabulary | None:
    """From the model's own tokenizer, or else from GPT-2's if `size` is that one's."""
    files = own_tokenizer(model)
    if not files and GPT2_VOCABULARY <= size <= PADDED_VOCABULARY and (file := pretrained_tokenizer()):
        files = [file]
    return read_vocabulary(model.name, files, size) if files else None


def read_vocabulary(name: str, files: list[Path], size: int) -> Vocabulary:
    source = " and ".join(file.name for file in files)
    paths = [str(file) for file in files]
    try:
        tokenizer = Tokenizer.from_file(*paths) if len(paths) == 1 else ByteLevelBPETokenizer.from_file(*paths)
    except Exception as error:  # the library raises no narrower type
        raise UsageError(f"model={name} has a {source} that cannot be read ({error}). Replace or remove it.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text).ids
        if max(ids, default=0) >= size:
            raise UsageError(f"model={name} has {size} embeddings, too few for its {source}. Replace or remove that.")
        return ids

    return Vocabulary(encode, lambda ids: tokenizer.decode(list(ids), skip_special_tokens=False))


def new_config(model: Model, **settings: Any) -> Any:
    architecture = model.architecture
    own = {key: value for key, value in asdict(architecture).items() if key != "model_type"}
    settings = {"num_hidden_layers": max(model.depth, model.layer + 1)} | own | settings
    try:
        return model.family.hf_classes(architecture.model_type).config(**settings, attn_implementation="sdpa")
    except Exception as error:  # its checks raise several types, which differ by version
        cause = " ".join(str(error).split()).rstrip(".")
        raise UsageError(f"transformers refuses the config of model={model.name} ({cause}). Correct it.") from error


def new_block(model: Model, layer: int, device: torch.device) -> HFBlock:
    block_class = model.family.hf_classes(model.architecture.model_type).block
    try:
        with device:
            return block_class(new_config(model), layer_idx=layer).eval().requires_grad_(False)
    except KeyError as error:
        unknown = f"activation_function={error.args[0]}"
        raise UsageError(f"model={model.name} has an unknown {unknown}. Correct its config.") from error


def random_block(model: Model, generator: torch.Generator, output_gain: float) -> HFBlock:
    block = new_block(model, model.layer, generator.device)
    model.family.randomise(block, generator, output_gain)
    return block


def random_input(model: Model, batch: int, seq: int, generator: torch.Generator) -> Tensor:
    noise = torch.randn(batch, seq, model.hparams.width, generator=generator, device=generator.device)
    return noise.add_(model.family.random_mean)


def duplicate(block: HFBlock) -> HFBlock:
    """The same block with its weights at new addresses."""
    config = family_of(block).config_of(block)
    return copy.deepcopy(block, {id(config): config})


def attention_mask(like: Tensor, causal: bool) -> Tensor:
    """A bare block is causal or not depending on its attention backend, unless it is given this."""
    seq = like.shape[1]
    return like.new_full((seq, seq), torch.finfo(like.dtype).min if causal else 0).triu_(1)[None, None]


def load(model: Model, batch: int, seq: int, generator: torch.Generator) -> tuple[HFBlock, Tensor, Input]:
    """Both in fp32 on the generator's device, and what the input was made from. Reads no later layer."""
    if model.folder is None:
        return random_block(model, generator, output_gain=0.5), random_input(model, batch, seq, generator), "random"
    checkpoint, layout = open_checkpoint(model), model.family.layout
    device = generator.device
    width = model.hparams.width
    chosen = read_block(checkpoint, model, model.layer, device)
    if not checkpoint.has_biases:
        log.warning("%s has no biases, so the block's are zero.", model.name)
    if not checkpoint.has_embeddings:
        log.warning("%s has no embeddings, so the input is random normal values, not a hidden state.", model.name)
        return chosen, random_input(model, batch, seq, generator), "random"
    words = checkpoint.tensor(f"{layout.embeddings}.weight", (None, width))
    positions = checkpoint.tensor(f"{layout.positions}.weight", (None, width))[:WINDOW] if layout.positions else None
    window = min(seq, WINDOW if positions is None else len(positions))
    tokens, origin = input_tokens(model, len(words), generator)
    starts = STRIDE * torch.arange(batch * -(-seq // window))
    hidden = words[tokens[(starts[:, None] + torch.arange(window)) % len(tokens)]].to(device).float()
    if positions is not None:
        hidden += positions[:window].to(device)
    mask = attention_mask(hidden, causal=True)
    for layer in range(model.layer):
        forward = model.family.stock(read_block(checkpoint, model, layer, device))
        hidden = torch.cat([forward(part, BlockCall(mask=mask)) for part in hidden.split(TOKENS_AT_ONCE // window)])
    return chosen, hidden.view(batch, -1, width)[:, :seq].contiguous(), origin


def read_block(checkpoint: TensorReader, model: Model, layer: int, device: torch.device) -> HFBlock:
    block = new_block(model, layer, device)
    prefix = f"{model.family.layout.blocks}.{layer}."
    checkpoint.require_no_others(prefix, block.state_dict())
    for name, parameter in block.named_parameters():
        if name.endswith(".bias") and not checkpoint.has_biases:
            parameter.zero_()
        else:
            parameter.copy_(checkpoint.tensor(prefix + name, tuple(parameter.shape)))
    return block
