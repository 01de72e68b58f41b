"""Reads what Hugging Face's `generate` has prepared for its decoding loop as a request to ours.

Each function raises Unsupported for what our loop does not do, and for bad input, which Hugging Face's then refuses.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from gpt2block.core.errors import Unsupported
from gpt2block.models.generation.request import Request, Sampling
from gpt2block.models.generation.sampler import Head
from gpt2block.models.patching.passes import CACHE_KEYS, refusal_of

KNOWN_KEYS = {*CACHE_KEYS, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
OUTPUTS = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")
NEVER = 2**31 - 1  # a column
PROCESSORS = (  # in the one order that `Sampling` stands for
    hf.RepetitionPenaltyLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
)


def read_request(
    prompt: Tensor, processors: list[Any], criteria: list[Any], config: Any, inputs: Mapping[str, Any], head: Head
) -> Request:
    """`inputs` are the keywords for the model's forward."""
    vocabulary, positions = len(head.words), head.most_positions
    if others := [key for key, value in inputs.items() if key not in KNOWN_KEYS and is_given(value)]:
        raise Unsupported(f"The fast loop takes no {others[0]}.")
    if config.return_dict_in_generate and (wanted := [name for name in OUTPUTS if getattr(config, name)]):
        raise Unsupported(f"The fast loop keeps only tokens, and {wanted[0]}=True asks for more.")
    if (cache := cache_in(inputs)) is not None and (refusal_of(cache) or cache.get_seq_length()):
        raise Unsupported("The fast loop starts from an empty DynamicCache or StaticCache.")
    require_tokens(prompt, head)
    max_length, eos = read_criteria(criteria, vocabulary)
    if (max_length := max(max_length, prompt.shape[1] + 1)) > positions:
        raise Unsupported(f"The text may grow past the model's {positions} positions. Lower max_new_tokens.")
    pad = 0
    if eos and len(prompt) > 1:
        pads = tokens_in(config._pad_token_tensor, vocabulary)
        if not pads:
            raise Unsupported("pad_token_id is not in the vocabulary.")
        pad = pads[0]
    start = read_padding(prompt, inputs.get("attention_mask"), inputs.get("position_ids"))
    sampling = replace(read_processors(processors, prompt, vocabulary), is_random=bool(config.do_sample))
    return Request(prompt, start, max_length, eos, pad, sampling)


def is_given(value: object) -> bool:
    return value is not None and value is not False


def cache_in(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[key] for key in CACHE_KEYS if inputs.get(key) is not None), None)


def tokens_in(tokens: Tensor | None, vocabulary: int) -> tuple[int, ...]:
    """Small models often keep GPT-2's special tokens, which they can never produce."""
    return () if tokens is None else tuple(token for token in tokens.flatten().tolist() if 0 <= token < vocabulary)


def require_tokens(prompt: Tensor, head: Head) -> None:
    fits = prompt.dim() == 2 and prompt.numel() and prompt.dtype in (torch.int32, torch.int64)
    if not fits or prompt.device != head.words.device:
        raise Unsupported("The fast loop starts from (batch, seq) tokens on the model's device.")
    least, most = prompt.cpu().aminmax()
    if least < 0 or most >= len(head.words):
        raise Unsupported("A token of the prompt is not in the vocabulary.")


def read_padding(prompt: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor | None:
    """How many columns of each row are padding, or None for none at all."""
    seq = prompt.shape[1]
    valid = torch.ones(prompt.shape, dtype=torch.int64, device="cpu") if mask is None else mask.cpu()
    start = (valid == 0).sum(1)
    wanted = torch.arange(seq, device="cpu") - start[:, None]
    if valid.shape != prompt.shape or (valid != (wanted >= 0)).any() or (start == seq).any():
        raise Unsupported("The fast loop takes padding only on the left. Set the tokenizer's padding_side='left'.")
    if positions is not None and (
        positions.shape not in (prompt.shape, (1, seq)) or ((positions.cpu() != wanted) & (wanted >= 0)).any()
    ):
        raise Unsupported("The fast loop counts positions from each row's first token, and position_ids do not.")
    return start if start.any() else None


def read_criteria(criteria: Iterable[Any], vocabulary: int) -> tuple[int, tuple[int, ...]]:
    """The greatest length, and the tokens that end a row."""
    max_length = NEVER
    eos: list[int] = []
    for criterion in criteria:
        if type(criterion) is hf.MaxLengthCriteria:
            max_length = min(max_length, criterion.max_length)
        elif type(criterion) is hf.EosTokenCriteria:
            eos += tokens_in(criterion.eos_token_id, vocabulary)
        else:
            raise Unsupported(f"The fast loop stops at a length or a token, and has no {type(criterion).__name__}.")
    return max_length, tuple(eos)


def read_processors(processors: Iterable[Any], prompt: Tensor, vocabulary: int) -> Sampling:
    sampling = Sampling()
    remaining = iter(PROCESSORS)

    def banning(tokens: Tensor, until: int) -> Sampling:
        bans = {token: max(until, sampling.earliest.get(token, 0)) for token in tokens_in(tokens, vocabulary)}
        return replace(sampling, earliest=sampling.earliest | bans)

    for processor in processors:
        kind = type(processor)
        if kind not in PROCESSORS:
            raise Unsupported(f"The fast loop has no {getattr(processor, '__name__', kind.__name__)}.")
        filters_plainly = getattr(processor, "filter_value", -torch.inf) == -torch.inf
        if kind not in remaining or not filters_plainly or getattr(processor, "min_tokens_to_keep", 1) != 1:
            raise Unsupported(f"The fast loop has a {kind.__name__} only as the generation config makes it.")
        match processor:
            case hf.RepetitionPenaltyLogitsProcessor(penalty=penalty, prompt_ignore_length=ignored):
                unpenalised = torch.as_tensor(0 if ignored is None else ignored)
                if unpenalised.numel() not in (1, len(prompt)) or unpenalised.max() > prompt.shape[1]:
                    raise Unsupported("The repetition penalty's prompt_ignore_length does not fit the prompt.")
                sampling = replace(sampling, penalty=penalty, unpenalised=unpenalised)
            case hf.MinLengthLogitsProcessor():
                sampling = banning(processor.eos_token_id, min(processor.min_length, NEVER))
            case hf.MinNewTokensLengthLogitsProcessor():
                length = processor.prompt_length_to_skip + processor.min_new_tokens
                sampling = banning(processor.eos_token_id, min(length, NEVER))
            case hf.SuppressTokensLogitsProcessor():
                sampling = banning(processor.suppress_tokens, NEVER)
            case hf.TemperatureLogitsWarper():
                sampling = replace(sampling, temperature=processor.temperature)
            case hf.TopKLogitsWarper():
                sampling = replace(sampling, top_k=processor.top_k)
            case hf.TopPLogitsWarper():
                sampling = replace(sampling, top_p=processor.top_p)
    return sampling
