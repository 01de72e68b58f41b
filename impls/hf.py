"""Hugging Face's own `GPT2Block`, as one span. It cannot be cut, so `eager` runs what is left around a swap."""

import copy
from typing import Any

import torch
from torch import Tensor

from gpt2block.contract import STEPS, Shape, Span, Spec, Weights
from gpt2block.impls._pytorch import check as check
from gpt2block.impls._pytorch import reject_params, takes_matmul

FALLBACK = "eager"


def fuse(steps: tuple[str, ...], weights: Weights, spec: Spec) -> Span | None:
    if steps != STEPS:
        return None
    reject_params(steps, spec)
    block = inference_twin(weights.source, spec.causal)
    # SDPA and FlashAttention read `is_causal`. The others attend to every token unless they are given a mask.
    implementation = block.attn.config._attn_implementation
    needs_mask = spec.causal and implementation != "sdpa" and "flash" not in implementation

    @takes_matmul
    def forward(x: Tensor) -> Tensor:
        out: Tensor = block(x, attention_mask=causal_mask(x) if needs_mask else None)
        return out

    def run(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            out = forward(value.unflatten(0, shape), matmul=spec.matmul).flatten(0, 1)
        return out, out

    return Span(steps, "hf", run)


def inference_twin(source: Any, causal: bool) -> Any:
    """The same parameters in a block of our own, so that turning dropout off leaves the caller's block as it was."""
    twin = copy.deepcopy(source, memo={id(parameter): parameter for parameter in source.parameters()})
    twin.attn.is_causal = causal
    twin.attn.config._attn_implementation = twin.attn.config._attn_implementation or "eager"  # unset in a bare block
    return twin.eval()


def causal_mask(x: Tensor) -> Tensor:
    seq = x.shape[1]
    return x.new_full((1, 1, seq, seq), float("-inf")).triu_(1)
