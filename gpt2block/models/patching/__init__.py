"""Runs the blocks of a Hugging Face model on our kernels. They stay the same objects, with their children and hooks."""

import copy
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gpt2block.core.block import Block
from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import Family
from gpt2block.families import FAMILIES, family_of
from gpt2block.models.from_hf import from_hf
from gpt2block.models.patching.passes import KEYWORD, Layout, Pass, start_pass
from gpt2block.native.torch_private import WatchedModule, has_hooks, parameter_versions, submodules

RECORDER = "transformers.utils.output_capturing"  # leaves hooks on every attention, idle unless its maps are wanted
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class PatchCall:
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
    refuses_lengths: str | None = None  # "" once it is known to take them


class PatchedBlock(WatchedModule):
    """Comes before a family's own block among the bases of `patched_class`. Pickles hold these two attributes."""

    _request: PatchCall
    _built: Built | None = None

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model passes the hidden state, the cache, the mask and the encoder's state by position."""
        call: Pass | None = kwargs.pop(KEYWORD, None)
        try:
            if call is None or len(args) != 4:
                raise Unsupported("A block was called from outside model(...). For one block, use gpt2block.from_hf.")
            x, cache, mask, encoded = args
            layout = call.layout(x, cache, mask, encoded)
            modules = list(submodules(self))
            self._require_inference(modules, x)
            block = self._kernels(modules, x, needs_lengths=any(counts is not None for counts in layout))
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
        spec = block.plan.spec
        zeros = x.new_zeros(len(x), spec.kv_heads, x.shape[1], spec.head_dim)
        kv = cache.update(zeros, zeros, getattr(self, spec.family.attention).layer_idx)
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
            if has_hooks(module, RECORDER):
                raise Unsupported("A layer inside a block has a hook, which the kernels would not call.")

    def _kernels(self, modules: list[nn.Module], x: Tensor, needs_lengths: bool) -> Block:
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
        if needs_lengths and built.refuses_lengths is None:  # found out on one token, before the cache has grown
            try:
                built.block(x[:1, :1], length=x.new_ones(1, dtype=torch.int32))
                built.refuses_lengths = ""
            except Unsupported as reason:
                built.refuses_lengths = f"{reason} An unpadded call with use_cache=False needs none."
        if needs_lengths and built.refuses_lengths:
            raise Unsupported(built.refuses_lengths)
        return built.block

    def after_conversion(self) -> None:
        self._built = None  # at once, so that a model which leaves a card leaves nothing on it

    def before_loading(self) -> None:
        self._built = None  # parameters made in inference mode have no version to tell by

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own kernels."""
        return {**super().__getstate__(), "_built": None}


@functools.cache
def patched_class(family: Family) -> type:
    stock = family.hf_classes().block
    return type(f"Patched_{family.name}", (PatchedBlock, stock), {"__module__": __name__})


def __getattr__(name: str) -> type:
    """How pickle finds a patched class."""
    if family := FAMILIES.get(name.removeprefix("Patched_")):
        return patched_class(family)
    raise AttributeError(name)


def build(block: Any, request: PatchCall) -> Built:
    for name, kind in family_of(block).hf_classes().layers.items():
        if type(layer := block.get_submodule(name)) is not kind:
            raise Unsupported(
                f"The blocks' {name} is a {type(layer).__name__}, and the kernels stand for a {kind.__name__}. "
                "Merge adapters into the weights, and leave the model unquantised."
            )
    kernels = from_hf(copy.copy(block), **request.arguments)  # a shallow copy, or the two would keep each other alive
    return Built(state_of(list(submodules(block))), [parameter.detach() for parameter in block.parameters()], kernels)


def state_of(modules: list[nn.Module]) -> list[Any]:
    return [*map(type, modules), *parameter_versions(modules)]


def patch(
    model: Model,
    impl: str | None = None,
    *,
    matmul: str | None = None,
    launch: str = "auto",
    params: Mapping[str, Mapping[str, Any]] | None = None,
    **stages: str | None,
) -> Model:
    """Patches a `GPT2Model`, or any model built on one, in place, and returns it. The arguments are `from_hf`'s.

    A call that the kernels do not cover runs Hugging Face's code, with one warning for each reason. Patching again
    replaces the choice and repacks the weights. A ValueError leaves the model as it was.
    """
    if "causal" in stages:
        raise UsageError("A patched model is always causal. Leave causal= out.")
    request = PatchCall({"impl": impl, "matmul": matmul, "launch": launch, "params": params, **stages})
    transformers = transformers_of(model)
    blocks = [(family, block) for family, transformer in transformers for block in getattr(transformer, family.blocks)]
    for family, block in blocks:
        stock = family.hf_classes().block
        if type(block) not in (stock, patched_class(family)) or "forward" in vars(block):
            raise UsageError(
                f"patch replaces the forward of stock {stock.__name__}s, and this model's {type(block).__name__} has "
                "its own. Load the model without custom blocks and without a device_map."
            )
    built = [build(block, request) for _, block in blocks]
    unpatch(model)
    for (family, block), kernels in zip(blocks, built, strict=True):
        block.__class__ = patched_class(family)
        block._request = request
        block._built = kernels
    for _, transformer in transformers:
        transformer._gpt2block_hook = transformer.register_forward_pre_hook(start_pass, with_kwargs=True)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was applied, and returns the model."""
    for family, transformer in transformers_of(model):
        if hook := vars(transformer).pop("_gpt2block_hook", None):
            hook.remove()
        for block in getattr(transformer, family.blocks):
            if isinstance(block, PatchedBlock):
                del block._request, block._built
                block.__class__ = family.hf_classes().block
    return model


def transformers_of(model: object) -> list[tuple[Family, Any]]:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    classes = {family: family.hf_classes().model for family in FAMILIES.values()}
    found = [(family, module) for family, kind in classes.items() for module in modules if isinstance(module, kind)]
    if found:
        return found
    raise UsageError(
        f"Expected a {' or '.join(kind.__name__ for kind in classes.values())} or a model built on one, and got a "
        f"{type(model).__name__}. For a pipeline, pass its .model. For one block, use gpt2block.from_hf."
    )
