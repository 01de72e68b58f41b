"""What one forward pass of a model asks for, found once for all its blocks. `torch.compile` traces this file."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer

from gpt2block.families import by_model_type
from gpt2block.models.patching.masks import OTHER_MASK, Padding
from gpt2block.native.torch_private import has_global_hooks, has_hooks

KEYWORD = "gpt2block_pass"  # the model hands the keywords that it does not know to every block
CACHE_KEYS = ("cache", "past_key_values")  # the name depends on the version of transformers
RECORDER = "transformers.utils.output_capturing"  # leaves hooks on every attention, idle unless its maps are wanted


class Pass:
    def __init__(self, refusal: str | None, unmasked: bool) -> None:
        self.refusal = refusal  # why the kernels cannot serve it
        self.unmasked = unmasked  # the caller gave no mask, so the model's own is causal and need not be read
        self.padding: Padding | None = None  # with it, the mask that the model gives its blocks is an empty one
        self.past: Tensor | None = None
        self.mask: Tensor | None = None
        self.reading: Tensor | None = None  # the token of the last block that was given `mask`
        self.positions: Tensor | None = None  # as a block takes them
        self._position_ids: Tensor | None = None
        self._has_begun = False

    def reach_block(self, x: Tensor, cache: Any, mask: Tensor | None, position_ids: Tensor | None) -> None:
        """The first block comes before the cache grows."""
        if position_ids is not None and position_ids is not self._position_ids:
            self._position_ids = position_ids
            self.positions = position_ids.to(x.device, torch.int32).expand(x.shape[:2]).contiguous()
            if position_ids.is_floating_point():
                self.refusal = "The kernels take whole numbers as position_ids."
        if mask is not self.mask:  # a hook can give each block its own
            self.mask, self.reading = mask, None
        if self._has_begun:
            return
        self._has_begun = True
        if self.padding is not None:
            self.padding = Padding(self.padding.mask.view(x.shape[0], -1))  # as the model would
        if cache is not None:
            self.refusal = self.refusal or refusal_of(cache)
            if not self.refusal:  # a StaticCache counts on the device
                self.past = x.new_zeros(x.shape[0], dtype=torch.int32).add_(cache.get_seq_length())


def start_pass(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook for the model, which does not tell its blocks whether attention maps are wanted.

    The model would expand a 2-D mask to `(batch, 1, seq, keys)`, but hands a 4-D one on as it is. So it gets an empty
    4-D one, and the blocks get the 2-D one.
    """
    call = new_pass(model, args, kwargs)
    kwargs = {**kwargs, KEYWORD: call}
    mask = kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and not call.refusal and only_our_blocks_see_the_mask(model):
        call.padding = Padding(mask)
        kwargs["attention_mask"] = mask.new_empty(0, 0, 0, 0)
    return args, kwargs


def new_pass(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass:
    config = model.config
    refusal = None
    if kwargs.get("output_attentions", config.output_attentions):
        refusal = "The kernels never form attention maps, which output_attentions=True asks for."
    elif (attention := config._attn_implementation) not in ("sdpa", "eager"):
        refusal = f"The masks of {attention} cannot be read. Load the model with attn_implementation='sdpa'."
    elif kwargs.get("is_causal") is False or getattr(config, "is_causal", None) is False:
        refusal = OTHER_MASK
    # Positions that start again pack several texts, and a subclass may make any mask.
    given = len(args) > 1 or kwargs.get("attention_mask") is not None or kwargs.get("position_ids") is not None
    return Pass(refusal, unmasked=not given and is_stock(model))


def is_stock(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.")


def only_our_blocks_see_the_mask(model: Any) -> bool:
    """In training, gradient checkpointing sees it too."""
    family = by_model_type().get(model.config.model_type)
    if family is None or not is_stock(model) or model.training or has_global_hooks():
        return False
    blocks = getattr(model, family.layout.blocks)
    for module in (model, *blocks):
        if has_hooks(module, RECORDER, __name__) or "forward" in module.__dict__:
            return False
    return all(hasattr(block, "_kernels") for block in blocks)


def refusal_of(cache: Any) -> str | None:
    """These caches hand out the very tensors that they keep, so a block can write into them."""
    if (
        type(cache) not in (DynamicCache, StaticCache)
        or cache.offloading
        or any(type(layer) not in (DynamicLayer, StaticLayer) for layer in cache.layers)
    ):
        return f"The kernels write a plain DynamicCache or StaticCache, and not this {type(cache).__name__}."
    held = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values) if tensor is not None)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in held):
        return "The kernels compute no gradients, and the cache asks for them."
    return None
