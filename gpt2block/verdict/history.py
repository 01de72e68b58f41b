"""The cache that a trial's new tokens are appended to, and what a call may do to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2block.block import attention_scale
from gpt2block.contract import Bounds
from gpt2block.models.blocks import HFBlock

SPARE = 5  # positions of a probe's cache behind the longest row
AS_BITS = {2: torch.int16, 4: torch.int32}  # by element size: types under which NaN equals itself


@dataclass(frozen=True)
class History:
    """Contenders only ever get copies of it."""

    k: Tensor  # (batch, heads, capacity, head_dim), in the storage type
    v: Tensor
    past: tuple[int, ...]
    seq: int  # how many tokens a call appends

    @property
    def full_rows(self) -> list[int]:
        """Those without room for the new tokens."""
        return [row for row, past in enumerate(self.past) if past + self.seq > self.k.shape[2]]

    def bounds(self, reuse: Bounds | None = None) -> Bounds:
        """A copy for a call to work on, in the tensors of `reuse` if that is given."""
        past = torch.tensor(self.past, dtype=torch.int32, device=self.k.device)
        if reuse is None or reuse.kv is None or reuse.past is None:
            return Bounds((self.k.clone(), self.v.clone()), past)
        return Bounds((reuse.kv[0].copy_(self.k), reuse.kv[1].copy_(self.v)), reuse.past.copy_(past))

    def written(self, used: Bounds) -> Tensor:
        """The new keys and values that a call left in `used`, side by side as `(batch, seq, 2 * width)`."""
        assert used.kv
        rows, slots = self._new_slots()
        return torch.cat([cache[rows, :, slots].flatten(2) for cache in used.kv], -1)

    def stray_write(self, used: Bounds) -> str | None:
        """What a call changed besides the new tokens' positions."""
        assert used.kv and used.past is not None
        if tuple(used.past.tolist()) != self.past:
            return "the kernel changed past"
        rows, slots = self._new_slots()
        allowed = torch.zeros_like(self.k[:, 0, :, 0], dtype=torch.bool)
        allowed[rows, slots] = True
        allowed[self.full_rows] = False
        for name, after, before in zip(("keys", "values"), used.kv, (self.k, self.v), strict=True):
            bits = AS_BITS[before.element_size()]
            changed = (after.view(bits) != before.view(bits)).any(3).any(1) & ~allowed
            if changed.any():
                row, position = changed.nonzero()[0].tolist()
                return f"the kernel changed the cached {name} at row {row}, position {position} (past={self.past[row]})"
        return None

    def _new_slots(self) -> tuple[Tensor, Tensor]:
        """Indices that broadcast to `(batch, seq)`. A full row gets its last positions."""
        device, last = self.k.device, self.k.shape[2] - self.seq
        first = torch.tensor(self.past, device=device).clamp_max(last)[:, None]
        return torch.arange(len(first), device=device)[:, None], first + torch.arange(self.seq, device=device)


def projected(source: HFBlock, hidden: Tensor) -> tuple[Tensor, ...]:
    """The queries, keys and values of a hidden state, each `(batch, heads, tokens, head_dim)` in fp32."""
    norm, layer = source.ln_1, source.attn.c_attn
    normed = torch.layer_norm(hidden.float(), norm.weight.shape, norm.weight.float(), norm.bias.float(), norm.eps)
    mixed = normed @ layer.weight.float() + layer.bias.float()
    return mixed.unflatten(2, (3, source.attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def recorded(source: HFBlock, hidden: Tensor, context: int) -> History:
    """What a model would have cached of the first `context` tokens, with just enough room for the others."""
    k, v = (tensor.to(hidden.dtype).contiguous() for tensor in projected(source, hidden)[1:])
    k[:, :, context:] = v[:, :, context:] = torch.nan
    return History(k, v, (context,) * len(hidden), hidden.shape[1] - context)


def telling(source: HFBlock, x: Tensor, past: Sequence[int], filler: Tensor, nan_beyond: bool = False) -> History:
    """A cache in which one key too few or too many changes the result for the last token of `x`.

    Among a thousand ordinary keys, one has next to no weight. So the keys of `filler`, a hidden state as long as the
    cache, are moved along that token's query. Its own key, the first cached one, the last, and all those between
    together then weigh the same. So does each stale key behind them, unless those are NaN.
    """
    query, own, _ = (tensor[:, :, -1:] for tensor in projected(source, x))
    _, k, v = projected(source, filler)
    query = query * attention_scale(source.attn)
    scores, target = (k * query).sum(3, keepdim=True), (own * query).sum(3, keepdim=True)
    positions = torch.arange(k.shape[2], device=k.device)[:, None]
    ends = torch.tensor(past, device=k.device).view(-1, 1, 1, 1)
    between = (positions > 0) & (positions < ends - 1)
    together = scores.masked_fill(~between, -torch.inf).logsumexp(2, keepdim=True)
    k = k + (target - torch.where(between, together, scores)) * query / query.square().sum(3, keepdim=True)
    if nan_beyond:
        k, v = (tensor.masked_fill(positions >= ends, torch.nan) for tensor in (k, v))
    return History(k.to(x.dtype).contiguous(), v.to(x.dtype).contiguous(), tuple(past), x.shape[1])
