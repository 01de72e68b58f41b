"""The cache that a trial's new tokens are appended to, and what a call may do to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core import fp8
from gpt2block.core.family import HFBlock, Hyperparameters
from gpt2block.core.kv_cache import KVCache, allocate_cache
from gpt2block.core.planner import split_heads
from gpt2block.core.spec import CacheFormat
from gpt2block.families import family_of
from gpt2block.verify.reference import Reference

TINY = torch.finfo(torch.float32).tiny  # a token of zeros can have a query of zeros
DENSE = CacheFormat()
HEADROOM = 16  # of an FP8 cache's scales, since trials and timed calls vary the new tokens
SPARE = 5  # positions of a probe's cache behind the longest row
AS_BITS = {2: torch.int16, 4: torch.int32}  # by element size: types under which NaN equals itself


@dataclass(frozen=True)
class CacheContents:
    """Kernels only ever get copies of it."""

    k: Tensor  # (batch, capacity, kv_heads, head_dim), in the storage type
    v: Tensor
    past: tuple[int, ...]
    seq: int  # how many tokens a call appends
    hparams: Hyperparameters
    form: CacheFormat = DENSE  # which it fits
    scales: tuple[float, ...] = ()  # in FP8, where `k` and `v` are dequantised values
    unquantised: tuple[Tensor, ...] = ()  # and these are what they were made from

    def fitted_to(self, form: CacheFormat, source: HFBlock, x: Tensor) -> "CacheContents":
        """Filled up to whole pages with NaN, and rounded to the format's values. `x` has the new tokens."""
        if form == self.form:
            return self
        missing = form.capacity_for(self.k.shape[1]) - self.k.shape[1]
        k, v = (F.pad(tensor, (0, 0, 0, 0, 0, missing), value=torch.nan) for tensor in (self.k, self.v))
        if not form.kv_dtype:
            return replace(self, k=k, v=v, form=form)
        texts = (torch.cat(pair, 1) for pair in zip((k, v), projected(source, x, self.past)[1:], strict=True))
        k_scale, v_scale = (float(fp8.scale_for(HEADROOM * text.nan_to_num().abs().amax())) for text in texts)
        while len({1.0, k_scale, v_scale}) < 3:  # or a kernel could ignore one, or swap them
            k_scale, v_scale = 2 * k_scale, 4 * v_scale
        rounded = fp8.as_cached(k, k_scale), fp8.as_cached(v, v_scale)
        return replace(self, k=rounded[0], v=rounded[1], form=form, scales=(k_scale, v_scale), unquantised=(k, v))

    @property
    def full_rows(self) -> list[int]:
        """Those without room for the new tokens."""
        return [row for row, past in enumerate(self.past) if past + self.seq > self.k.shape[1]]

    def new_cache(self, form: CacheFormat) -> KVCache:
        return self.fill(allocate_cache(form, self.k, len(self.k), self.k.shape[1], self.hparams))

    def fill(self, cache: KVCache) -> KVCache:
        for held, scale in zip(cache.scales, self.scales, strict=False):
            torch.as_tensor(held).fill_(scale)
        cache.scatter(self.k, self.v)
        cache.past.copy_(torch.tensor(self.past, dtype=torch.int32))
        return cache

    def written(self, used: KVCache) -> Tensor:
        """The new keys and values that a call left in `used`, side by side as `(batch, seq, 2 * kv_width)`."""
        return torch.cat([tensor[self._new_slots()].flatten(2) for tensor in used.gather()], -1)

    def stray_write(self, used: KVCache) -> str | None:
        """What a call changed besides the new tokens' positions."""
        if tuple(used.past.tolist()) != self.past:
            return "the kernel changed past"
        allowed = torch.zeros_like(self.k[:, :, 0, 0], dtype=torch.bool)
        allowed[self._new_slots()] = True
        allowed[self.full_rows] = False
        for name, after, before in zip(("keys", "values"), used.gather(), (self.k, self.v), strict=True):
            bits = AS_BITS[before.element_size()]
            differs = after.view(bits) != before.view(bits)
            if used.scales:  # FP8 has fewer NaNs
                differs &= ~(after.isnan() & before.isnan())
            changed = differs.any(3).any(2) & ~allowed
            if changed.any():
                row, position = changed.nonzero()[0].tolist()
                return f"the kernel changed the cached {name} at row {row}, position {position} (past={self.past[row]})"
        return None

    def _new_slots(self) -> tuple[Tensor, Tensor]:
        """Indices that broadcast to `(batch, seq)`. A full row gets its last positions."""
        device = self.k.device
        first = torch.tensor(self.past, device=device).clamp_max(self.k.shape[1] - self.seq)[:, None]
        return torch.arange(len(first), device=device)[:, None], first + torch.arange(self.seq, device=device)


def hparams_of(source: HFBlock) -> Hyperparameters:
    return family_of(source).read_hparams(source)


def projected(source: HFBlock, hidden: Tensor, pasts: Sequence[int] = ()) -> tuple[Tensor, ...]:
    """The queries, keys and values of a hidden state, each `(batch, tokens, heads, head_dim)` in fp32."""
    qkv, _ = Reference(source, torch.float32, causal=True).run(("ln_1", "qkv"), hidden, hidden, pasts=pasts)
    return split_heads(qkv, len(hidden), hidden.shape[1], hparams_of(source))


def recorded_cache(source: HFBlock, hidden: Tensor, context: int) -> CacheContents | None:
    """What a model would have cached of the first `context` tokens, with just enough room for the others."""
    if not context:
        return None
    k, v = (tensor.to(hidden.dtype).contiguous() for tensor in projected(source, hidden)[1:])
    k[:, context:] = v[:, context:] = torch.nan
    return CacheContents(k, v, (context,) * len(hidden), hidden.shape[1] - context, hparams_of(source))


def sensitive_cache(
    source: HFBlock, x: Tensor, past: Sequence[int], starts: Sequence[int], filler: Tensor, nan_beyond: bool
) -> CacheContents:
    """A cache in which one key too few or too many changes the result for the last token of `x`.

    Among a thousand ordinary keys, one has next to no probability. So the keys of `filler`, a hidden state as long as
    the cache, are moved along that token's query. Its own key, the first cached one, the last, and all those between
    together then have the same probability. So does each stale key behind them and each padded key before
    `starts`, unless those are NaN.
    """
    hparams = hparams_of(source)
    query, own_key, _ = (tensor[:, -1:] for tensor in projected(source, x, past))
    _, k, v = projected(source, filler)
    query = query[:, :, :: hparams.group] * hparams.scale  # the first of each KV head's group
    scores = (k * query).sum(3, keepdim=True)
    target = (own_key * query).sum(3, keepdim=True)
    positions = torch.arange(k.shape[1], device=k.device)[:, None, None]
    ends = torch.tensor(past, device=k.device).view(-1, 1, 1, 1)
    firsts = torch.tensor(starts, device=k.device).view(-1, 1, 1, 1) if starts else 0
    between = (positions > firsts) & (positions < ends - 1)
    together = scores.masked_fill(~between, -torch.inf).logsumexp(1, keepdim=True)
    k = k + (target - torch.where(between, together, scores)) * query / query.square().sum(3, keepdim=True).clamp_min(
        TINY
    )
    if nan_beyond:
        k, v = (tensor.masked_fill((positions < firsts) | (positions >= ends), torch.nan) for tensor in (k, v))
    return CacheContents(k.to(x.dtype).contiguous(), v.to(x.dtype).contiguous(), tuple(past), x.shape[1], hparams)
