"""The block as a PyTorch module."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gpt2block.core.block_operator import call_as_operator
from gpt2block.core.errors import UsageError
from gpt2block.core.handles import handle_of
from gpt2block.core.kv_cache import cache_in
from gpt2block.core.masking import check_counts
from gpt2block.core.plan_keeper import PlanKeeper
from gpt2block.core.planner import Plan
from gpt2block.core.positions import check_positions
from gpt2block.core.spec import AttentionMetadata, ForwardContext, ran_by
from gpt2block.native import torch_private


class Block(torch_private.LeanModule):
    """Maps `(batch, seq, width)` to the same shape. `from_hf` makes one, and `stages` names what runs each stage."""

    def __init__(self, children: Mapping[str, nn.Module], make_plan: Callable[[], Plan]) -> None:
        super().__init__()
        for name, child in children.items():  # under Hugging Face's names, so that state dicts are interchangeable
            self.add_module(name, child)
        self._make_plan = make_plan
        self._start()

    def _start(self) -> None:
        self.keeper = PlanKeeper(self._make_plan)
        self._handle = handle_of(self)

    @property
    def plan(self) -> Plan:
        return self.keeper.plan

    @property
    def stages(self) -> dict[str, str]:
        return ran_by(self.plan.spans)

    def refresh(self) -> None:
        """Repacks the weights. Call it after changing the shared parameters other than through this module."""
        self.keeper.refresh()

    def forward(
        self,
        x: Tensor,
        *,
        kv: tuple[Tensor, Tensor] | None = None,
        past: Tensor | None = None,
        start: Tensor | None = None,
        length: Tensor | None = None,
        positions: Tensor | None = None,
        **cached: Any,  # the keywords of other cache layouts
    ) -> Tensor:
        """`past`, `start` and `length` are int32 `(batch,)` tensors on the device, and are left as they are.

        `kv` is a cache of two `(batch, kv_heads, capacity, head_dim)` tensors, of which each row has filled `past`
        positions. The new tokens are written behind those; a row without room for them writes nothing and gives NaN.
        Only the keys from `start` up to `length`, counted from position 0, are attended to.

        With `pages`, an int32 `(batch, most pages)` table, `kv` is two `(pages, page_size, kv_heads, head_dim)` pools.
        In FP8 those take `kv_scales=(k_scale, v_scale)`.

        RoPE counts on from `past`, unless `positions`, an int32 `(batch, seq)` tensor, gives each token's.
        """
        keeper, shape, tracing = self.keeper, x.shape, is_dynamo_compiling()
        on_its_card = tracing or keeper.prepare_call()
        plan = keeper.plan
        if tracing and (cached or not plan.traceable):
            counts = {"past": past, "start": start, "length": length, "positions": positions}
            return call_as_operator(self._handle, x, dict(kv=kv, **counts, **cached))
        fits = len(shape) == 3 and shape[2] == plan.spec.width and x.dtype is plan.dtype and x.device == plan.device
        if not fits or 0 in shape or not on_its_card:
            return self._edge_case(x, fits, kv=kv, past=past, start=start, length=length, positions=positions, **cached)
        unmasked = (
            kv is None and past is None and start is None and length is None and not (cached and any_given(cached))
        )
        if positions is not None:
            check_positions(positions, x, plan.spec)
        elif unmasked and (whole_block := plan.spans[0].plain_call):
            return whole_block(x)
        metadata = None if unmasked else self._metadata(x, start, length, kv=kv, past=past, **cached)
        if metadata is not None and metadata.cache is not None and shape[1] > metadata.cache.capacity:
            return torch.full_like(x, torch.nan)  # no row has room, whatever its past
        run = plan.steps
        context = ForwardContext(shape[0], shape[1], metadata, positions)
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
        plan = self.plan
        if not fits:
            raise UsageError(
                f"The block takes (batch, seq, {plan.spec.width}) {plan.dtype} on {plan.device}, and got "
                f"{tuple(x.shape)} {x.dtype} on {x.device}. If the Hugging Face model has moved since, call refresh()."
            )
        if x.numel() == 0:
            return torch.empty_like(x)
        with on_device(plan.device):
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

    def after_loading(self) -> None:
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its own weights."""
        return {name: value for name, value in super().__getstate__().items() if name not in ("keeper", "_handle")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()


def any_given(arguments: Mapping[str, Any]) -> bool:
    return any(value is not None for value in arguments.values())


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
