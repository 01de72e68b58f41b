"""Runs the blocks of a Hugging Face model on our kernels. They stay the same objects, with their children and hooks."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch import nn

from gpt2block.core.errors import UsageError
from gpt2block.core.family import SHARED, Family, HFClasses
from gpt2block.families import every_class
from gpt2block.models.dropping import require_weights
from gpt2block.models.patching.blocks import PatchedBlock, patched_class
from gpt2block.models.patching.generate import install_loop, remove_loop
from gpt2block.models.patching.kernels import Kernels, PatchCall
from gpt2block.models.patching.passes import start_pass

Model = TypeVar("Model", bound=nn.Module)


class Body(NamedTuple):
    """A `GPT2Model` or the like, within the user's model."""

    family: Family
    classes: HFClasses
    module: Any

    @property
    def blocks(self) -> Any:
        return getattr(self.module, self.family.layout.blocks)

    @property
    def shared(self) -> dict[str, nn.Module]:
        return {name: getattr(self.module, name) for name in self.family.shared}


def patch(
    model: Model,
    impl: str | None = None,
    *,
    matmul: str | None = None,
    weights: str | None = None,
    launch: str = "auto",
    params: Mapping[str, Mapping[str, Any]] | None = None,
    keep_weights: bool = True,
    **stages: str | None,
) -> Model:
    """Patches a GPT-2, Llama or Qwen model in place, and returns it. The arguments are `from_hf`'s.

    `generate` then runs each token in one CUDA graph. A call that the kernels or that loop do not cover runs Hugging
    Face's code, with one warning for each reason. Patching again replaces the choice and repacks the weights. A
    ValueError leaves the model as it was.
    """
    if "causal" in stages:
        raise UsageError("A patched model is always causal. Leave causal= out.")
    request = PatchCall(
        {"impl": impl, "matmul": matmul, "weights": weights, "launch": launch, "params": params, **stages}
    )
    bodies = bodies_of(model)
    blocks = [(body, block) for body in bodies for block in body.blocks]
    for body, block in blocks:
        stock = body.classes.block
        if type(block) not in (stock, patched_class(stock)) or "forward" in vars(block):
            raise UsageError(
                f"patch replaces the forward of stock {stock.__name__}s, and this model's {type(block).__name__} has "
                "its own. Load the model without custom blocks and without a device_map."
            )
    built = [Kernels(block, request, body.shared) for body, block in blocks]
    for kernels in built:
        kernels.check()
    for kernels in built:
        kernels.build()
        if not keep_weights:  # one block at a time, so that the model never lies in memory twice
            kernels.drop_weights()
    for (_, block), kernels in zip(blocks, built, strict=True):
        if isinstance(block, PatchedBlock):
            block._kernels.hand_graphs_to(kernels)
    restore(model)
    for (body, block), kernels in zip(blocks, built, strict=True):
        block.__class__ = patched_class(body.classes.block)
        block._request = request
        block._kernels = kernels
        setattr(block, SHARED, body.shared)
    for body in bodies:
        body.module._gpt2block_hook = body.module.register_forward_pre_hook(start_pass, with_kwargs=True)
    install_loop(model)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was applied, and returns the model."""
    for body in bodies_of(model):
        require_weights(body.module)
    restore(model)
    return model


def restore(model: nn.Module) -> None:
    for body in bodies_of(model):
        if hook := vars(body.module).pop("_gpt2block_hook", None):
            hook.remove()
        for block in body.blocks:
            if isinstance(block, PatchedBlock):
                block._kernels.release()
                block.forget_loading()
                del block._request, block._kernels
                vars(block).pop(SHARED, None)
                block.__class__ = body.classes.block
    remove_loop(model)


def bodies_of(model: object) -> list[Body]:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    known = every_class()
    if found := [Body(*kind, module) for kind in known for module in modules if isinstance(module, kind[1].model)]:
        return found
    raise UsageError(
        f"Expected a {' or '.join(classes.model.__name__ for _, classes in known)} or a model built on one, and got a "
        f"{type(model).__name__}. For a pipeline, pass its .model. For one block, use gpt2block.from_hf."
    )
