"""The class that a patched model's blocks take on. They stay the same objects, with the same children and hooks."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Attention, GPT2Block
from transformers.pytorch_utils import Conv1D

from gpt2block.block import Block, from_hf
from gpt2block.contract import Unsupported
from gpt2block.patching.passes import KEYWORD, Layout, Pass

LAYERS = {
    "ln_1": nn.LayerNorm,
    "attn": GPT2Attention,
    "attn.c_attn": Conv1D,
    "attn.c_proj": Conv1D,
    "ln_2": nn.LayerNorm,
    "mlp": GPT2MLP,
    "mlp.c_fc": Conv1D,
    "mlp.c_proj": Conv1D,
}
RECORDER = "transformers.utils.output_capturing"  # leaves hooks on every attention, idle unless its maps are wanted


@dataclass(frozen=True)
class Request:
    """One call of `patch`, shared by all its blocks."""

    arguments: Mapping[str, Any]  # for from_hf
    warned: set[str] = field(default_factory=set)

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"gpt2block is running Hugging Face's own blocks. {reason}", stacklevel=2)


@dataclass
class Built:
    """The kernels for one state of a block's parameters."""

    state: list[Any]
    kept: list[Tensor]  # so that no other weights can come to lie at the addresses in `state`
    block: Block | str  # or why there is none
    refuses_bounds: str | None = None  # "" once it is known to take them


class PatchedBlock(GPT2Block):
    _request: Request
    _built: Built | None = None

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`GPT2Model` passes the hidden state, the cache, the mask and the encoder's state by position."""
        call: Pass | None = kwargs.pop(KEYWORD, None)
        try:
            if call is None or len(args) != 4:
                raise Unsupported("A block was called from outside model(...). For one block, use gpt2block.from_hf.")
            x, cache, mask, encoded = args
            layout, modules = call.layout(x, cache, mask, encoded), list(inside(self))
            self._require_inference(modules, x)
            block = self._kernels(modules, x, needs_bounds=any(counts is not None for counts in layout))
        except Unsupported as reason:
            self._request.warn(str(reason))
        else:
            return self._run(block, x, cache, layout)
        return super().forward(*args, **kwargs)

    def _run(self, block: Block, x: Tensor, cache: Any, layout: Layout) -> Tensor:
        past, start, length, order = layout
        if cache is None:
            return block(x, start=start, length=length)
        # The cache makes room by taking zeros, and the block writes the real keys and values over them.
        zeros = x.new_zeros(len(x), self.attn.num_heads, x.shape[1], self.attn.head_dim)
        kv = cache.update(zeros, zeros, self.attn.layer_idx)
        if order is None:
            return block(x, kv=kv, past=past, start=start, length=length)
        index = order[:, None, :, None].expand_as(kv[0])
        ordered = tuple(tensor.gather(2, index) for tensor in kv)
        out: Tensor = block(x, kv=ordered, past=past, start=start, length=length)
        for tensor, written in zip(kv, ordered, strict=True):
            tensor.scatter_(2, index, written)
        return out

    def _require_inference(self, modules: list[nn.Module], x: Tensor) -> None:
        if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in self.parameters())):
            raise Unsupported("The kernels compute no gradients. For inference, call the model under torch.no_grad().")
        if torch.is_autocast_enabled(x.device.type):
            raise Unsupported("The kernels do not follow autocast. Convert the model with .to(dtype) instead.")
        for module in modules:
            if module.training and isinstance(module, nn.Dropout) and module.p:
                raise Unsupported("The kernels have no dropout. For inference, call model.eval().")
            if module._forward_pre_hooks or (
                module._forward_hooks
                and any(getattr(hook, "__module__", None) != RECORDER for hook in module._forward_hooks.values())
            ):
                raise Unsupported("A layer inside a block has a hook, which the kernels would not call.")

    def _kernels(self, modules: list[nn.Module], x: Tensor, needs_bounds: bool) -> Block:
        """Built anew if the parameters have been replaced, moved or written to since the last call."""
        state = state_of(modules)
        if (built := self._built) is None or built.state != state:
            try:
                built = build(self, self._request)
            except Unsupported as reason:
                built = Built(state, [], str(reason))
            self._built = built
        if isinstance(built.block, str):
            raise Unsupported(built.block)
        if needs_bounds and built.refuses_bounds is None:  # found out on one token, before the cache has grown
            try:
                built.block(x[:1, :1], length=x.new_ones(1, dtype=torch.int32))
                built.refuses_bounds = ""
            except Unsupported as reason:
                built.refuses_bounds = f"{reason} An unpadded call with use_cache=False needs no bounds."
        if needs_bounds and built.refuses_bounds:
            raise Unsupported(built.refuses_bounds)
        return built.block

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._built = None  # at once, so that a model which leaves a card leaves nothing on it
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._built = None  # parameters made in inference mode have no version to tell by
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own kernels."""
        return {**super().__getstate__(), "_built": None}


def build(block: Any, request: Request) -> Built:
    for name, kind in LAYERS.items():
        if type(layer := block.get_submodule(name)) is not kind:
            raise Unsupported(
                f"The blocks' {name} is a {type(layer).__name__}, and the kernels stand for a {kind.__name__}. "
                "Merge adapters into the weights, and leave the model unquantised."
            )
    kernels = from_hf(copy.copy(block), **request.arguments)  # a shallow copy, or the two would keep each other alive
    return Built(state_of(list(inside(block))), [parameter.detach() for parameter in block.parameters()], kernels)


def inside(module: nn.Module) -> Iterator[nn.Module]:
    """`modules()` without `module` itself, in a fraction of the time."""
    for child in module._modules.values():
        if child is not None:
            yield child
            yield from inside(child)


def state_of(modules: list[nn.Module]) -> list[Any]:
    parameters = (p for module in modules for p in module._parameters.values() if p is not None)
    return [*map(type, modules), *((p.data_ptr(), p.is_inference() or p._version) for p in parameters)]
