"""A block's call as one operator, for `torch.compile`, which cannot trace a launch through ctypes or a repacking."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpt2block.core.handles import NAMESPACE, TAGS, owner_of

COUNTS = ("past", "start", "length", "positions", "pages")  # a call may write to any other keyword's tensors


def call_as_operator(handle: Tensor, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    """`arguments` are the keywords of `Block.forward`."""
    written, names = [], []
    for name, value in arguments.items():
        if value is not None and name not in COUNTS:
            for tensor in value if isinstance(value, tuple | list) else [value]:
                written.append(tensor if isinstance(tensor, Tensor) else x.new_full((), tensor, dtype=torch.float32))
                names.append(name)
    operator = writing_block if written else reading_block
    return operator(handle, x.detach(), [arguments.get(name) for name in COUNTS], written, " ".join(names))


def run_block(handle: Tensor, x: Tensor, counts: list[Tensor | None], written: list[Tensor], names: str) -> Tensor:
    """`names` has the keyword of each tensor in `written`. One that recurs takes a tuple."""
    arguments: dict[str, Any] = {name: given for name, given in zip(COUNTS, counts, strict=True) if given is not None}
    for name in set(names.split()):
        own = tuple(tensor for keyword, tensor in zip(names.split(), written, strict=True) if keyword == name)
        arguments[name] = own if len(own) > 1 else own[0]
    return owner_of(handle).forward(x, **arguments).contiguous()


def register(name: str, *mutated: str) -> Callable[..., Tensor]:
    operator = torch.library.custom_op(f"{NAMESPACE}::{name}", run_block, mutates_args=mutated, tags=TAGS)
    operator.register_fake(lambda handle, x, *others: x.new_empty(x.shape))
    return operator


writing_block = register("writing_block", "written")
reading_block = register("reading_block")  # Inductor crashes on an operator that may write, but has nothing to write to
