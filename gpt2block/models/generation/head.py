"""What lies between two passes through the blocks: the final norm, the logits, the greedy token, and its embedding."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Head(NamedTuple):
    words: Tensor  # (vocabulary, width): both the embeddings and the output layer
    positions: Tensor  # (at least capacity, width)
    norm_weight: Tensor
    norm_bias: Tensor
    eps: float


class State(NamedTuple):
    """A text in the making. It stays on the device, at fixed addresses."""

    tokens: Tensor  # (capacity,) int64
    past: Tensor  # (1,) int32: the position of the newest token
    x: Tensor  # (1, 1, width): that token's embedding


def advance(hidden: Tensor, head: Head, state: State) -> None:
    """Appends the token that follows from `hidden`, the last block's `(width,)` output for the newest token."""
    logits = F.linear(F.layer_norm(hidden, hidden.shape, head.norm_weight, head.norm_bias, head.eps), head.words)
    token = logits.argmax(0, keepdim=True)
    state.past.add_(1)
    position = state.past.clamp(max=len(state.tokens) - 1).long()
    state.tokens.index_copy_(0, position, token)
    torch.add(head.words.index_select(0, token), head.positions.index_select(0, position), out=state.x[0])
