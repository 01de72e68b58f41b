"""Reads an attention mask as the lengths that our blocks take: the caller's 2-D one, or the model's 4-D one."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from gpt2block.core.errors import Unsupported
from gpt2block.core.masking import visible_keys

OTHER_MASK = "The attention mask is not causal with padding at the ends of each row."

Array = TypeVar("Array", Tensor, np.ndarray)


class Layout(NamedTuple):
    start: Tensor | None = None
    length: Tensor | None = None
    order: Tensor | None = None  # (batch, keys): the lengths hold for a cache whose slots are taken in this order
    misread: Tensor | None = None  # (batch,): the rows that the lengths do not describe


class Padding:
    """The caller's `(batch, keys)` mask, from which the model has been kept from building a 4-D one."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._is_expanded = False
        self._expanded: Tensor | None = None

    def expanded(self, attention: Any, x: Tensor, cache: Any) -> Tensor | None:
        """What the model would have built. `cache` does not count the new tokens in the layer of `attention` yet."""
        if not self._is_expanded:
            self._expanded = create_causal_mask(attention.config, x, self.mask, cache, layer_idx=attention.layer_idx)
            self._is_expanded = True
        return self._expanded


def read_on_host(mask: Tensor | Padding, x: Tensor, past: Tensor | None, keys: int) -> Layout:
    """Synchronises. Raises Unsupported for a mask that lengths cannot express, and leaves out needless ones.

    The card is idle meanwhile, so this uses NumPy, whose calls cost a fraction of PyTorch's.
    """
    batch, seq, _ = x.shape
    if isinstance(mask, Padding):
        on_device = fitted(mask, past, keys)
    else:
        on_device, is_causal = valid_in(mask, batch, seq, past, keys)
        if not is_causal.all():
            raise Unsupported(OTHER_MASK)
    valid, cached = fetch(on_device, None if keys == seq else past)
    valid[:, cached + seq :] = False
    order = None
    if has_gaps(valid).any():  # as in generation behind padding on the right. Cached keys may come in any order.
        order = np.where(np.arange(keys) < cached, valid, 2).argsort(axis=1, kind="stable")
        valid = np.take_along_axis(valid, order, axis=1)
        if has_gaps(valid).any():
            raise Unsupported(OTHER_MASK)
    start = valid.argmax(1)
    length = start + valid.sum(1)

    def sent(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(x.device, non_blocking=True)

    return Layout(
        start=sent(start.astype(np.int32)) if start.any() else None,
        length=sent(length.astype(np.int32)) if (length != cached + seq).any() else None,
        order=None if order is None else sent(order),
    )


def read_on_device(mask: Tensor | Padding, x: Tensor, past: Tensor | None, keys: int) -> Layout:
    """For a CUDA graph, each of whose replays may have another mask."""
    batch, seq, _ = x.shape
    if not isinstance(mask, Padding):
        valid, is_causal = valid_in(mask, batch, seq, past, keys)
        return Layout(*bounds(valid), misread=has_gaps(valid) | ~is_causal)
    valid = fitted(mask, past, keys).to(x.device, torch.bool)
    if past is not None:
        valid = valid & (torch.arange(keys, device=x.device) < past[:1] + seq)
    return Layout(*bounds(valid), misread=has_gaps(valid))


def fitted(padding: Padding, past: Tensor | None, keys: int) -> Tensor:
    """As in Hugging Face's code, a mask is cut to the size of a cache, and hides the slots that it does not reach."""
    missing = keys - padding.mask.shape[1]
    if missing and past is None:
        raise Unsupported(OTHER_MASK)
    return F.pad(padding.mask, (0, missing)) if missing else padding.mask


def fetch(valid: Tensor, past: Tensor | None) -> tuple[np.ndarray, int]:
    """A new boolean array, and how many tokens are cached, from one copy to the host."""
    if past is None:
        return valid.cpu().to(torch.bool, copy=True).numpy(), 0
    both = torch.cat([valid.to(past.device, torch.bool), past[:, None]], dim=1).cpu().numpy()
    return both[:, :-1] != 0, int(both[0, -1])


def valid_in(mask: Tensor, batch: int, seq: int, past: Tensor | None, keys: int) -> tuple[Tensor, Tensor]:
    """The `(batch, keys)` keys that a boolean or additive mask leaves, and which of its rows are causal."""
    if mask.shape not in ((batch, 1, seq, keys), (1, 1, seq, keys)):
        raise Unsupported(OTHER_MASK)
    if mask.is_floating_point():
        visible, hidden = mask == 0, mask <= torch.finfo(mask.dtype).min
    else:
        visible, hidden = mask.bool(), ~mask.bool()
    valid = visible[:, 0, -1]
    causal = visible_keys(valid, seq, 0 if past is None else past[:1], causal=True)
    return valid.expand(batch, keys), torch.where(causal, visible, hidden).flatten(1).all(1)


def bounds(valid: Tensor) -> tuple[Tensor, Tensor]:
    start = valid.int().argmax(1)
    return start.int(), (start + valid.sum(1)).int()


def has_gaps(valid: Array) -> Array:
    runs = valid[:, 0] + (valid[:, 1:] & ~valid[:, :-1]).sum(1)
    return runs > 1
