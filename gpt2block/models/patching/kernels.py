"""Runs one block of a patched model: on our kernels, or with Hugging Face's code where its weights or mask need that.

To `torch.compile` all of this is one operator, since the choice depends on values.
"""

import copy
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gpt2block.core.block import Block
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import SHARED, BlockCall
from gpt2block.core.handles import NAMESPACE, TAGS, handle_of, owner_of
from gpt2block.core.masking import fill_nan
from gpt2block.core.plan_keeper import is_capturing
from gpt2block.families import family_of
from gpt2block.models.dropping import drop_weights, require_weights
from gpt2block.models.from_hf import from_hf
from gpt2block.models.patching.masks import OTHER_MASK, Layout, Padding, read_on_device, read_on_host
from gpt2block.native.torch_private import own_buffers, parameter_versions, submodules, versions

FALLING_BACK = "gpt2block is running Hugging Face's own blocks. "


@dataclass(frozen=True)
class PatchCall:
    """One call of `patch`, shared by all its blocks."""

    arguments: Mapping[str, Any]  # for from_hf
    warned: set[str] = field(default_factory=set)

    def warn(self, reason: str, consequence: str = FALLING_BACK) -> None:
        if (message := consequence + reason) not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)


@dataclass
class MaskReading:
    """Shared by the blocks of one pass."""

    found: Layout | str | None = None  # once it is read: its layout, or why there is none
    padding: Padding | None = None  # in place of the blocks' mask


class Kernels:
    """They are built at the first call, and repacked whenever the parameters have been replaced, moved or written."""

    def __init__(self, source: Any, request: PatchCall, shared: Mapping[str, nn.Module]) -> None:
        self._source = weakref.ref(source)  # which holds this
        self._shared = shared
        self._request = request
        self.handle = handle_of(self)
        self.block: Block | None = None
        self.state: list[Any] | None = None  # of the parameters that were last seen
        self._kept: list[Tensor] = []  # so that no other weights can come to lie at the addresses in `state`
        self._refusal: str | None = None
        self._mask_had_no_gaps = True  # in the last call outside a CUDA graph

    @property
    def source(self) -> Any:
        return self._source()

    def check(self) -> None:
        """Raises Unsupported for a block that no kernels stand for."""
        source = self.source
        require_weights(source)
        family = family_of(source)
        for name, kind in family.classes_of(source).layers.items():
            if type(layer := source.get_submodule(name)) is not kind:
                raise Unsupported(
                    f"The blocks' {name} is a {type(layer).__name__}, and the kernels stand for a {kind.__name__}. "
                    "Merge adapters into the weights, and leave the model unquantised."
                )
        family.read_hparams(source)

    def build(self) -> None:
        """Raises Unsupported for parameters that the kernels do not cover."""
        self.check()
        if self.block:
            self.block.refresh()
        else:
            twin = copy.copy(self.source)  # or the two would keep each other alive
            setattr(twin, SHARED, self._shared)
            self.block = from_hf(twin, **self._request.arguments)
        self._note_state()

    def drop_weights(self) -> None:
        assert self.block
        drop_weights(self.block)
        self._note_state()

    def _note_state(self) -> None:
        self.state, self._refusal = self._state_now(), None
        self._kept = [tensor.detach() for tensor in (*self.source.parameters(), *self._shared_buffers())]

    def _shared_buffers(self) -> list[Tensor]:
        return [buffer for module in self._shared.values() for buffer in own_buffers(module)]

    def _state_now(self) -> list[Any]:
        modules = list(submodules(self.source))
        return [*map(type, modules), *parameter_versions(modules), *versions(self._shared_buffers())]

    def renew(self) -> None:
        try:
            self.build()
        except Unsupported as reason:
            self.state, self._refusal = self._state_now(), str(reason)
            if self.block:
                self.block.keeper.outdate_graphs()

    def current(self) -> Block:
        """For the parameters as they are now. Raises Unsupported if the kernels do not cover those."""
        if self.state != self._state_now():
            self.renew()
        if self._refusal or not self.block:
            raise Unsupported(self._refusal)
        return self.block

    def follow_conversion(self) -> None:
        """A graph needs the weights at once. Otherwise they go, so that a model leaves nothing on its old card."""
        if self.block and self.block.keeper.captured:
            return self.renew()
        self.block, self.state, self._kept = None, None, []

    def hand_graphs_to(self, heir: "Kernels") -> None:
        if self.block and heir.block:
            heir.block.keeper.take_graphs_of(self.block.keeper)

    def release(self) -> None:
        """A CUDA graph that has captured these must not read freed memory, so that stays as long as the source."""
        if self.block and (captured := self.block.keeper.captured):
            self.block.keeper.outdate_graphs(warn=False)
            weakref.finalize(self.source, id, captured.packed)

    def run(
        self,
        x: Tensor,
        kv: list[Tensor],
        past: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        reading: MaskReading,
    ) -> Tensor:
        """`kv` is empty, or already has room for the new tokens."""
        try:
            block = self.current()  # first, since the card is idle once the mask has been read
            layout = self._layout(x, kv, past, mask, reading)
            out = in_order(block, x, kv, past, positions, layout)
        except Unsupported as reason:
            self._request.warn(str(reason))
        else:
            return out if layout.misread is None else fill_nan(out, layout.misread)
        family = family_of(self.source)
        cache = None if past is None else GrownCache(*kv, past=past)
        if reading.padding:
            mask = reading.padding.expanded(getattr(self.source, family.attention), x, cache)
        return family.stock(self.source)(x, BlockCall(cache, mask, positions))

    def _layout(
        self, x: Tensor, kv: list[Tensor], past: Tensor | None, mask: Tensor | None, reading: MaskReading
    ) -> Layout:
        if (given := reading.padding or mask) is None:
            self._mask_had_no_gaps = True
            return Layout()
        if reading.found is None:
            keys = kv[0].shape[2] if kv else x.shape[1]
            try:
                if not is_capturing(x.device):
                    self._mask_had_no_gaps = False
                    reading.found = read_on_host(given, x, past, keys)
                    self._mask_had_no_gaps = reading.found.order is None
                elif self._mask_had_no_gaps:
                    reading.found = read_on_device(given, x, past, keys)
                else:
                    reading.found = OTHER_MASK
            except Unsupported as reason:
                reading.found = str(reason)
        if isinstance(reading.found, str):
            raise Unsupported(reading.found)
        return reading.found


def in_order(
    block: Block, x: Tensor, kv: list[Tensor], past: Tensor | None, positions: Tensor | None, layout: Layout
) -> Tensor:
    lengths = {"start": layout.start, "length": layout.length, "positions": positions}
    if layout.order is None:
        return block(x, kv=tuple(kv) or None, past=past, **lengths)
    index = layout.order[:, None, :, None].expand_as(kv[0])
    ordered = tuple(tensor.gather(2, index) for tensor in kv)
    out = block(x, kv=ordered, past=past, **lengths)
    for tensor, written in zip(kv, ordered, strict=True):
        tensor.scatter_(2, index, written)
    return out


@dataclass
class GrownCache:
    """For Hugging Face's attention and masks, in place of a cache that has already made room."""

    k: Tensor
    v: Tensor
    past: Tensor = field(kw_only=True)

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slots = self.past[0] + torch.arange(k.shape[2], device=k.device)
        return self.k.index_copy_(2, slots, k), self.v.index_copy_(2, slots, v)

    def get_query_offset(self, layer_idx: int) -> Tensor:
        return self.past[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.k.shape[2], 0


def run_block(
    handle: Tensor,
    x: Tensor,
    kv: list[Tensor],
    past: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    positions: Tensor | None,
    unmasked: bool,
    earlier: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`padding` is the caller's 2-D mask, in place of `mask`.

    `earlier` is the second result of the block before: a token that carries what it has read of the mask.
    """
    reading = getattr(earlier, "reading", None) or MaskReading(
        found=Layout() if unmasked else None, padding=None if padding is None else Padding(padding)
    )
    with torch.no_grad():
        out = owner_of(handle).run(x, kv, past, mask, positions, reading)
    token = torch.empty(1, device="cpu")
    token.reading = reading  # type: ignore[attr-defined]
    return out.contiguous(), token


operator = torch.library.custom_op(f"{NAMESPACE}::patched_block", run_block, mutates_args=("kv",), tags=TAGS)
operator.register_fake(lambda handle, x, *others: (x.new_empty(x.shape), torch.empty(1, device="cpu")))
