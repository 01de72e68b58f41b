"""The block as a PyTorch module."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpt2block.core.errors import UsageError
from gpt2block.core.family import STEPS
from gpt2block.core.kv_cache import cache_in
from gpt2block.core.masking import check_counts
from gpt2block.core.planner import Plan
from gpt2block.core.spec import AttentionMetadata, ForwardContext, SpanFn, ran_by
from gpt2block.native import torch_private


class Steps(NamedTuple):
    """A span runs at its first step. Its other steps are `already_run`."""

    ln_1: SpanFn
    qkv: SpanFn
    attention: SpanFn
    proj: SpanFn
    ln_2: SpanFn
    mlp: SpanFn


def already_run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
    return value, residual


class Block(torch_private.LeanModule):
    """Maps `(batch, seq, width)` to the same shape. `from_hf` makes one, and `stages` names what runs each stage."""

    def __init__(self, children: Mapping[str, nn.Module], make_plan: Callable[[], Plan]) -> None:
        super().__init__()
        for name, child in children.items():  # under Hugging Face's names, so that state dicts are interchangeable
            self.add_module(name, child)
        self._make_plan = make_plan
        self.register_load_state_dict_post_hook(lambda block, _keys: block.refresh())
        self.refresh()

    def refresh(self) -> None:
        """Repacks the weights. Call it after changing the shared parameters other than through this module."""
        self.plan = plan = self._make_plan()
        self.stages = ran_by(plan.spans)
        like = plan.weights["qkv"][0]
        cuda_index = like.device.index if like.is_cuda else None
        # One plain tuple, since each attribute of a Module that a call reads costs host time.
        self._for_calls = plan.spec.width, like.dtype, like.device, cuda_index, plan.spans[0].plain_call
        starting_at = {span.steps[0]: span.run for span in plan.spans}
        self._steps = Steps(*(starting_at.get(step, already_run) for step in STEPS))

    def forward(
        self,
        x: Tensor,
        *,
        kv: tuple[Tensor, Tensor] | None = None,
        past: Tensor | None = None,
        start: Tensor | None = None,
        length: Tensor | None = None,
        **cached: Any,  # the keywords of other cache layouts
    ) -> Tensor:
        """`past`, `start` and `length` are int32 `(batch,)` tensors on the device, and are left as they are.

        `kv` is a cache of two `(batch, kv_heads, capacity, head_dim)` tensors, of which each row has filled `past`
        positions. The new tokens are written behind those; a row without room for them writes nothing and gives NaN.
        Only the keys from `start` up to `length`, counted from position 0, are attended to.
        """
        width, dtype, device, cuda_index, whole_block = self._for_calls
        shape = x.shape
        fits = len(shape) == 3 and shape[2] == width and x.dtype is dtype and x.device == device
        if not fits or 0 in shape or (cuda_index is not None and cuda_index != torch_private.current_device()):
            return self._edge_case(x, fits, kv=kv, past=past, start=start, length=length, **cached)
        unmasked = kv is None and past is None and start is None and length is None and not cached
        if unmasked and whole_block:
            return whole_block(x)
        metadata = None if unmasked else self._metadata(x, start, length, kv=kv, past=past, **cached)
        if metadata is not None and metadata.cache is not None and shape[1] > metadata.cache.capacity:
            return torch.full_like(x, torch.nan)  # no row has room, whatever its past
        run = self._steps
        context = ForwardContext(shape[0], shape[1], metadata)
        residual = (x.detach() if x.requires_grad else x).flatten(0, 1)

        hidden, residual = run.ln_1(residual, residual, context)
        hidden, residual = run.qkv(hidden, residual, context)
        hidden, residual = run.attention(hidden, residual, context)
        hidden, residual = run.proj(hidden, residual, context)  # adds the residual
        hidden, residual = run.ln_2(hidden, residual, context)
        hidden, residual = run.mlp(hidden, residual, context)  # adds the residual
        return hidden.view(shape)

    def _edge_case(self, x: Tensor, fits: bool, **arguments: Any) -> Tensor:
        """A tensor of another kind, an empty one, or one on a card that is not the current one."""
        width, dtype, device, _, _ = self._for_calls
        if not fits:
            raise UsageError(
                f"The block takes (batch, seq, {width}) {dtype} on {device}, and got {tuple(x.shape)} "
                f"{x.dtype} on {x.device}. If the Hugging Face model has moved since, call refresh()."
            )
        if x.numel() == 0:
            return torch.empty_like(x)
        with on_device(device):
            return self.forward(x, **arguments)

    def _metadata(self, x: Tensor, start: Tensor | None, length: Tensor | None, **cached: Any) -> AttentionMetadata:
        cache = cache_in(cached, x, self.plan.spec)
        check_counts("start", start, x)
        check_counts("length", length, x)
        self.plan.require_metadata(None if cache is None else cache.layout)
        return AttentionMetadata(cache, start, length)

    def extra_repr(self) -> str:
        return ", ".join(f"{stage}={name}" for stage, name in self.stages.items())

    def after_conversion(self) -> None:
        self.refresh()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
