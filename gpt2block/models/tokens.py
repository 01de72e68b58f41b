"""The tokens whose hidden state is a block's input: the bundled text wherever a tokenizer can be found."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints.files import BPE_FILES, TOKENIZER, folder_of
from gpt2block.models.checkpoints.hub import pretrained_tokenizer
from gpt2block.results.job import Model
from gpt2block.results.result import Input

log = logging.getLogger(__name__)

TEXT = Path(__file__).with_name("text.txt")
GPT2_VOCABULARY, PADDED_VOCABULARY = 50257, 50304  # nanoGPT pads to a multiple of 64, and never looks those rows up
RANDOM_TOKENS = 4096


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
