"""Reads what one forward pass of a model asks for, once for all its blocks: its mask and its cache, as lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer

from gpt2block.core.errors import Unsupported
from gpt2block.core.masking import visible_keys

KEYWORD = "gpt2block_pass"  # the model hands the keywords that it does not know to every block
OTHER_MASK = "The attention mask is not causal with padding at the ends of each row."


class Layout(NamedTuple):
    past: Tensor | None = None
    start: Tensor | None = None
    length: Tensor | None = None
    order: Tensor | None = None  # (batch, keys): the lengths hold for a cache whose slots are taken in this order


def start_pass(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook for the model, which does not tell its blocks whether attention maps are wanted."""
    config = model.config
    refusal = None
    if kwargs.get("output_attentions", config.output_attentions):
        refusal = "The kernels never form attention maps, which output_attentions=True asks for."
    elif (attention := config._attn_implementation) not in ("sdpa", "eager"):
        refusal = f"The masks of {attention} cannot be read. Load the model with attn_implementation='sdpa'."
    elif kwargs.get("is_causal") is False or getattr(config, "is_causal", None) is False:
        refusal = OTHER_MASK
    return args, {**kwargs, KEYWORD: Pass(refusal)}


class Pass:
    def __init__(self, refusal: str | None) -> None:
        self._found: Layout | str | None = refusal  # the layout once it is read, or why there is none

    def layout(self, x: Tensor, cache: Any, mask: Tensor | None, encoded: Tensor | None) -> Layout:
        """Raises Unsupported for a pass that lengths cannot express. The first block asks before the cache grows."""
        if encoded is not None:
            raise Unsupported("The kernels have no cross-attention.")
        if self._found is None:
            try:
                self._found = read_layout(x, cache, mask)
            except Unsupported as reason:
                self._found = str(reason)
        if isinstance(self._found, str):
            raise Unsupported(self._found)
        return self._found


def read_layout(x: Tensor, cache: Any, mask: Tensor | None) -> Layout:
    batch, seq, _ = x.shape
    if mask is not None and x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported("A mask cannot be read while a CUDA graph is captured. Capture gpt2block.from_hf's blocks.")
    if cache is not None:
        require_plain(cache)
    past = 0 if cache is None else int(cache.get_seq_length())
    filled = None if cache is None else x.new_full((batch,), past, dtype=torch.int32)
    if mask is None:
        return Layout(filled)
    keys = cache.layers[0].max_cache_len if isinstance(cache, StaticCache) else past + seq
    valid = valid_in(mask, batch, seq, past, keys)
    order = None
    if has_gaps(valid):  # as when generation goes on behind padding on the right. Cached keys may come in any order.
        order = torch.where(torch.arange(keys) < past, valid, 2).argsort(dim=1, stable=True)
        valid = valid.gather(1, order)
        if has_gaps(valid):
            raise Unsupported(OTHER_MASK)
    start = valid.int().argmax(1)
    length = start + valid.sum(1)
    return Layout(
        past=filled,
        start=start.to(x.device, torch.int32) if start.any() else None,
        length=length.to(x.device, torch.int32) if (length != past + seq).any() else None,
        order=None if order is None else order.to(x.device),
    )


def require_plain(cache: Any) -> None:
    """These caches hand out the very tensors that they keep, so a block can write into them."""
    if (
        type(cache) not in (DynamicCache, StaticCache)
        or cache.offloading
        or any(type(layer) not in (DynamicLayer, StaticLayer) for layer in cache.layers)
    ):
        raise Unsupported(
            f"The kernels write a plain DynamicCache or StaticCache, and not this {type(cache).__name__}."
        )
    held = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values) if tensor is not None)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in held):
        raise Unsupported("The kernels compute no gradients, and the cache asks for them.")


def valid_in(mask: Tensor, batch: int, seq: int, past: int, keys: int) -> Tensor:
    """The `(batch, keys)` keys that a causal mask leaves, on the CPU. It is boolean, or else added to the scores."""
    if mask.shape not in ((batch, 1, seq, keys), (1, 1, seq, keys)):
        raise Unsupported(OTHER_MASK)
    if mask.is_floating_point():
        visible, hidden = mask == 0, mask <= torch.finfo(mask.dtype).min
    else:
        visible, hidden = mask.bool(), ~mask.bool()
    valid = visible[:, 0, -1]
    if not torch.where(visible_keys(valid, seq, past, causal=True), visible, hidden).all():
        raise Unsupported(OTHER_MASK)
    return valid.cpu().expand(batch, keys)


def has_gaps(valid: Tensor) -> bool:
    runs = valid[:, 0] + (valid[:, 1:] & ~valid[:, :-1]).sum(1)
    return bool((runs > 1).any())
