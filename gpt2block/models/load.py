"""The block that a job runs, and its input."""

import logging
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from gpt2block.job import Model, Refusal
from gpt2block.models.blocks import HFBlock, attention_mask, new_block, random_block, random_input
from gpt2block.models.checkpoint import Checkpoint
from gpt2block.models.locate import TOKENIZER

log = logging.getLogger(__name__)

TEXT = Path(__file__).with_name("text.txt")
WINDOW = 1024  # tokens
STRIDE = 389  # tokens between the starts of windows: a prime, so that no two rows are alike
TOKENS_AT_ONCE = 8192


def load(model: Model, batch: int, seq: int, generator: torch.Generator) -> tuple[HFBlock, Tensor]:
    """Both in fp32, on the generator's device. Reads no layer after the chosen one."""
    if model.folder is None:
        return random_block(model, generator, output_gain=0.5), random_input(model, batch, seq, generator)
    checkpoint, device, width = Checkpoint(model.name, model.folder), generator.device, model.architecture.n_embd
    words, positions = (checkpoint.tensor(f"{table}.weight", (None, width)) for table in ("wte", "wpe"))
    window = min(seq, WINDOW, len(positions))
    tokens = text_tokens(model.name, model.folder, len(words), generator)
    starts = STRIDE * torch.arange(batch * -(-seq // window))
    windows = tokens[(starts[:, None] + torch.arange(window)) % len(tokens)]
    hidden = words[windows].to(device).float() + positions[:window].to(device).float()
    mask = attention_mask(hidden, causal=True)
    for layer in range(model.layer):
        block = read_block(checkpoint, model, layer, device)
        hidden = torch.cat([block(part, attention_mask=mask) for part in hidden.split(TOKENS_AT_ONCE // window)])
    return read_block(checkpoint, model, model.layer, device), hidden.view(batch, -1, width)[:, :seq].contiguous()


def read_block(checkpoint: Checkpoint, model: Model, layer: int, device: torch.device) -> HFBlock:
    block = new_block(model, layer, device)
    for name, parameter in block.named_parameters():
        parameter.copy_(checkpoint.tensor(f"h.{layer}.{name}", tuple(parameter.shape)))
    return block


def text_tokens(name: str, folder: Path, vocabulary: int, generator: torch.Generator) -> Tensor:
    if not (folder / TOKENIZER).is_file():
        log.warning("%s has no %s, so the input is the hidden state of random tokens.", name, TOKENIZER)
        return torch.randint(vocabulary, (4 * WINDOW,), generator=generator, device=generator.device).cpu()
    try:
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # the library raises no narrower type
        raise Refusal(f"model={name} has a {TOKENIZER} that cannot be read ({error}). Replace or remove it.") from error
    tokenizer.no_truncation()
    tokens = torch.tensor(tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids)
    if tokens.max() >= vocabulary:
        raise Refusal(f"model={name} has {vocabulary} embeddings, too few for its {TOKENIZER}. Replace or remove that.")
    return tokens
