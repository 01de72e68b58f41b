"""Finds implementations by name or by file. Listing them imports none."""

import difflib
import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType

from gpt2block.own import files

PACKAGE = "gpt2block.impls"


def names() -> list[str]:
    """A module whose name starts with an underscore is code that implementations share."""
    modules = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def load(name: str) -> ModuleType:
    """`family.member` is one of several implementations in a package that has `members()` and `member(name)`."""
    if isinstance(name, files.KernelFile):
        from gpt2block.own.load import implementation  # imports PyTorch

        return implementation(name)
    family, _, member = name.partition(".")
    module = importlib.import_module(f"{PACKAGE}.{family}")
    return module.member(member) if member else module


def kernel(key: str, name: str) -> str:
    """What `load` takes for the user's `key=name`. Raises a ValueError that says what to type."""
    if files.is_path(name):
        return files.locate(key, name)
    family, dot, _ = str(name).partition(".")
    if dot and family in names() and hasattr(module := load(family), "members"):
        require(key, name, [f"{family}.{member}" for member in module.members()])
    else:
        require(key, name, names(), "or name a .py or .cu file")
    return name


def require(key: str, value: object, choices: Iterable[str], *others: str) -> None:
    """Raises a ValueError that says what to type, unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        close = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {key}={close[0]}?" if close else ""
        raise ValueError(f"{key}={value} is not known.{hint} Choose from {', '.join([*choices, *others])}.")
