"""Hugging Face's own `GPT2Block`, as one span. It cannot be cut, so `eager` runs what is left around a swap."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from gpt2block.bounds import spoil, valid_keys, visible_keys
from gpt2block.cache import append
from gpt2block.contract import STEPS, Bounds, Shape, Span, Spec, Unsupported, Weights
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
    def forward(x: Tensor, bounds: Bounds | None) -> Tensor:
        if bounds is None:
            return stock(block, x, None, causal_mask(x) if needs_mask else None)
        if implementation not in ("sdpa", "eager"):
            raise Unsupported(
                f"impl=hf passes padding and caches as a mask, which {implementation} does not take. "
                "Load the model with attn_implementation='sdpa'."
            )
        cache = BoundedCache(bounds, x, spec.causal)
        out = stock(block, x, cache, cache.mask)
        return out if cache.overflows is None else spoil(out, cache.overflows)

    def run(value: Tensor, residual: Tensor, shape: Shape, bounds: Bounds | None = None) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            out = forward(value.unflatten(0, shape), bounds, matmul=spec.matmul).flatten(0, 1)
        return out, out

    return Span(steps, "hf", run)


def stock(block: Any, x: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
    """Hugging Face's code, even for a block of a patched model. The cache's keyword differs between its versions."""
    out: Tensor = GPT2Block.forward(block, x, cache, mask)
    return out


class BoundedCache:
    """Presents bounds as the cache and the mask that Hugging Face's attention takes.

    It adds a last key and value of zeros, which only the queries that see nothing else attend to.
    """

    def __init__(self, bounds: Bounds, x: Tensor, causal: bool) -> None:
        kv, past, start, length = self._bounds = bounds
        seq = x.shape[1]
        self._valid = valid_keys(seq if kv is None else kv[0].shape[2], start, length, x.device)
        if past is not None:
            self._valid = self._valid & valid_keys(self._valid.shape[1], None, past + seq, x.device)
        visible = visible_keys(self._valid, seq, 0 if past is None else past, causal)
        visible = torch.cat([visible, ~visible.any(-1, keepdim=True)], -1)
        self.mask = x.new_zeros(visible.shape).masked_fill_(~visible, float("-inf"))
        self.overflows: Tensor | None = None

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        kv, past = self._bounds[:2]
        if kv is not None and past is not None:
            _filled, self.overflows = append(k.transpose(1, 2), v.transpose(1, 2), kv, past)
        return tuple(F.pad(t.where(self._valid[:, None, :, None], 0), (0, 0, 0, 1)) for t in kv or (k, v))


def inference_twin(source: Any, causal: bool) -> Any:
    """The same parameters in a block of our own, so that turning dropout off leaves the caller's block as it was."""
    twin = copy.deepcopy(source, memo={id(parameter): parameter for parameter in source.parameters()})
    twin.attn.is_causal = causal
    twin.attn.config._attn_implementation = twin.attn.config._attn_implementation or "eager"  # unset in a bare block
    return twin.eval()


def causal_mask(x: Tensor) -> Tensor:
    seq = x.shape[1]
    return x.new_full((1, 1, seq, seq), float("-inf")).triu_(1)
