"""The rungs from a naive kernel to ours. Each is an implementation of its own, named as in `qkv=ladder.naive`.

Importing this and listing its members does not import PyTorch.
"""

import functools
from typing import Any

from gpt2block.contract import Spec, Unsupported
from gpt2block.impls.ladder import rungs
from gpt2block.impls.ladder.starters import starter

__all__ = ["check", "member", "members", "starter"]


def members() -> list[str]:
    return rungs.names()


@functools.cache
def member(name: str) -> Any:
    """The rung as a module: an object with the hooks of `contract.py`."""
    from gpt2block.impls.ladder.hooks import hooks_of

    return hooks_of(name)


def check(stage: str, spec: Spec) -> None:
    raise Unsupported("ladder is a family of kernels. Name a rung, as in qkv=ladder.naive, or run task=ladder.")
