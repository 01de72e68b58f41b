"""The class that a block of a patched model takes on. `torch.compile` traces its `forward`."""

import functools
import inspect
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gpt2block.core.family import SHARED
from gpt2block.families import by_model_type, every_class
from gpt2block.models.patching.kernels import FALLING_BACK, Kernels, PatchCall, operator, run_block
from gpt2block.models.patching.passes import CACHE_KEYS, KEYWORD, RECORDER, Pass
from gpt2block.native.torch_private import WatchedModule, has_hooks, submodules


class PatchedBlock(WatchedModule):
    """Comes before a family's own block among the bases of `patched_class`. Pickles hold `_request`."""

    _attention_name: ClassVar[str]
    _argument_names: ClassVar[tuple[str, ...]]  # of the stock forward
    _takes_positions: ClassVar[bool]
    _request: PatchCall
    _kernels: Kernels

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call: Pass | None = kwargs.pop(KEYWORD, None)
        if call is None:
            refusal = "A block was called from outside model(...). For one block, use gpt2block.from_hf."
        else:
            given = {**dict(zip(self._argument_names, args, strict=False)), **kwargs}
            x, mask = given["hidden_states"], given.get("attention_mask")
            cache = given.get(CACHE_KEYS[0], given.get(CACHE_KEYS[1]))
            call.reach_block(x, cache, mask, given.get("position_ids") if self._takes_positions else None)
            if not (refusal := self.refusal(call, x, given.get("encoder_hidden_states"))):
                kv = [] if cache is None else self._make_room(cache, x)
                unmasked = call.unmasked and not has_hooks(self, RECORDER)
                run = operator if is_dynamo_compiling() else run_block
                mask, padding = (mask, None) if call.padding is None else (None, call.padding.mask)
                handle = self._kernels.handle
                out, call.reading = run(handle, x, kv, call.past, mask, padding, call.positions, unmasked, call.reading)
                return out
            if call.padding is not None:
                mask = call.padding.expanded(getattr(self, self._attention_name), x, cache)
                args, kwargs = (), {**given, "attention_mask": mask}
        if is_dynamo_compiling():
            warn_while_tracing(refusal)
        else:
            self._request.warn(refusal)
        return super().forward(*args, **kwargs)

    def refusal(self, call: Pass, x: Tensor, encoded: Tensor | None) -> str:
        """Why the kernels cannot serve this call whatever its values, or nothing."""
        if encoded is not None:
            return "The kernels have no cross-attention."
        if call.refusal:
            return call.refusal
        if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in self.parameters())):
            return "The kernels compute no gradients. For inference, call the model under torch.no_grad()."
        if torch.is_autocast_enabled(x.device.type):
            return "The kernels do not follow autocast. Convert the model with .to(dtype) instead."
        for module in submodules(self):
            dropout = module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")
            if module.training and dropout:
                return "The kernels have no dropout. For inference, call model.eval()."
            if has_hooks(module, RECORDER):
                return "A layer inside a block has a hook, which the kernels would not call."
        return ""

    def _make_room(self, cache: Any, x: Tensor) -> list[Tensor]:
        """The cache takes zeros, and the block writes the real keys and values over them."""
        attention = getattr(self, self._attention_name)
        heads = getattr(attention.config, "num_key_value_heads", None) or attention.config.num_attention_heads
        zeros = x.new_zeros(x.shape[0], heads, x.shape[1], attention.head_dim)
        return list(cache.update(zeros, zeros, attention.layer_idx))

    def after_conversion(self) -> None:
        self._kernels.follow_conversion()

    def before_loading(self) -> None:
        self._kernels.state = None  # parameters made in inference mode have no version to tell by

    def after_loading(self) -> None:
        """At once, on the stream that loaded them, for the sake of CUDA graphs."""
        if self._kernels.block:
            self._kernels.renew()

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own kernels."""
        return {name: value for name, value in super().__getstate__().items() if name != "_kernels"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_built", None)  # format 1 has it
        super().__setstate__(state)
        self._kernels = Kernels(self, self._request, state.get(SHARED, {}))


@torch.compiler.assume_constant_result
def warn_while_tracing(reason: str) -> None:
    warnings.warn(FALLING_BACK + reason, stacklevel=1)


@functools.cache
def patched_class(stock: Any) -> type:
    family, classes = next(known for known in every_class() if known[1].block is stock)
    namespace = {
        "__module__": __name__,
        "_attention_name": family.attention,
        "_argument_names": tuple(inspect.signature(stock.forward).parameters)[1:],
        "_takes_positions": family.takes_positions,
    }
    return type(f"Patched_{classes.config.model_type}", (PatchedBlock, stock), namespace)


def __getattr__(name: str) -> type:
    """How pickle finds a patched class."""
    if family := by_model_type().get(model_type := name.removeprefix("Patched_")):
        return patched_class(family.hf_classes(model_type).block)
    raise AttributeError(name)
