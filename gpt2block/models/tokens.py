"""The tokens whose hidden state is a block's input: the bundled text wherever a tokenizer can be found."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints.files import BPE_FILES, TOKENIZER
from gpt2block.models.checkpoints.hub import pretrained_tokenizer
from gpt2block.results.result import Input

log = logging.getLogger(__name__)

TEXT = Path(__file__).with_name("text.txt")
GPT2_VOCABULARY, PADDED_VOCABULARY = 50257, 50304  # nanoGPT pads to a multiple of 64, and never looks those rows up
RANDOM_TOKENS = 4096


def input_tokens(name: str, folder: Path, vocabulary: int, generator: torch.Generator) -> tuple[Tensor, Input]:
    if files := tokenizer_in(folder):
        return text_tokens(name, files, vocabulary), "text"
    if GPT2_VOCABULARY <= vocabulary <= PADDED_VOCABULARY:
        if vocabulary > GPT2_VOCABULARY:
            log.warning(
                "%s has %d embeddings. The input uses the first %d, GPT-2's.", name, vocabulary, GPT2_VOCABULARY
            )
        vocabulary = GPT2_VOCABULARY
        if file := pretrained_tokenizer():
            log.warning("%s has no tokenizer, so the input is the hidden state of a text in GPT-2's tokens.", name)
            return text_tokens(name, [file], vocabulary), "text"
    log.warning("%s has no tokenizer, so the input is the hidden state of random tokens.", name)
    tokens = torch.randint(vocabulary, (RANDOM_TOKENS,), generator=generator, device=generator.device)
    return tokens.cpu(), "random tokens"


def tokenizer_in(folder: Path) -> list[Path]:
    """Its files, or none."""
    choices = ([folder / name for name in names] for names in ((TOKENIZER,), BPE_FILES))
    return next((files for files in choices if all(file.is_file() for file in files)), [])


def text_tokens(name: str, files: list[Path], vocabulary: int) -> Tensor:
    source = " and ".join(file.name for file in files)
    return torch.tensor(read_vocabulary(name, files, vocabulary, source).bundled_text())


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]

    def bundled_text(self) -> list[int]:
        return self.encode(TEXT.read_text(encoding="utf-8"))


def read_vocabulary(name: str, files: list[Path], size: int, source: str) -> Vocabulary:
    """`source` is what a refusal calls the files."""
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
