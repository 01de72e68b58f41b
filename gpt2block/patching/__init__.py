"""Runs the blocks of a Hugging Face GPT-2 on our kernels, and leaves the rest of the model as it is."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block, GPT2Model

from gpt2block.patching.blocks import PatchedBlock, Request, build
from gpt2block.patching.passes import announce

Model = TypeVar("Model", bound=nn.Module)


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
        raise ValueError("A patched GPT-2 is always causal. Leave causal= out.")
    request = Request({"impl": impl, "matmul": matmul, "launch": launch, "params": params, **stages})
    transformers = transformers_of(model)
    blocks = [block for transformer in transformers for block in transformer.h]
    for block in blocks:
        if type(block) not in (GPT2Block, PatchedBlock) or "forward" in vars(block):
            raise ValueError(
                f"patch replaces the forward of stock GPT2Blocks, and this model's {type(block).__name__} has its own. "
                "Load the model without custom blocks and without a device_map."
            )
    built = [build(block, request) for block in blocks]
    unpatch(model)
    for block, kernels in zip(blocks, built, strict=True):
        block.__class__, block._request, block._built = PatchedBlock, request, kernels
    for transformer in transformers:
        transformer._gpt2block_hook = transformer.register_forward_pre_hook(announce, with_kwargs=True)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was applied, and returns the model."""
    for transformer in transformers_of(model):
        if hook := vars(transformer).pop("_gpt2block_hook", None):
            hook.remove()
        for block in transformer.h:
            if type(block) is PatchedBlock:
                del block._request, block._built
                block.__class__ = GPT2Block
    return model


def transformers_of(model: object) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (found := [module for module in modules if isinstance(module, GPT2Model)]):
        raise ValueError(
            f"Expected a GPT2Model or a model built on one, and got a {type(model).__name__}. "
            "For a pipeline, pass its .model. For one block, use gpt2block.from_hf."
        )
    return found
