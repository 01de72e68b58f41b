"""Opens a safetensors file or a PyTorch pickle. Only a pickle, or reading a tensor, imports PyTorch."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from gpt2block.core.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

ZIP, PICKLE, LFS_POINTER = b"PK\x03\x04", b"\x80", b"version https://git-lfs"  # how such files begin
NESTING = 3  # how deep in a training checkpoint's dicts the weights may lie


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, Stored]
    model_args: Mapping[str, Any] | None = None  # nanoGPT's record of the architecture


def open_file(file: Path) -> Contents:
    """The first bytes decide the format, since people use the suffixes freely."""
    try:
        with file.open("rb") as stream:
            start = stream.read(len(LFS_POINTER))
    except OSError as error:
        raise UsageError(f"{file.name} cannot be read ({error.strerror}). Check its permissions.") from error
    if start == LFS_POINTER:
        raise UsageError(f"{file.name} is a Git LFS pointer, not the weights. Run git lfs pull in its folder.")
    if start[8:9] == b"{":  # a JSON header, after its length
        return open_safetensors(file)
    if start.startswith((ZIP, PICKLE)):
        return open_pickle(file, mmap=start.startswith(ZIP))
    found = "is neither safetensors nor a PyTorch checkpoint" if start else "is empty"
    raise UsageError(f"{file.name} {found}. Give a file written by save_pretrained, save_file or torch.save.")


def damaged(file: Path, error: Exception) -> UsageError:
    cause = re.split(r"\. |\n", str(error).strip())[0] or type(error).__name__
    return UsageError(f"{file.name} cannot be read: it is truncated or damaged ({cause}). Download or save it again.")


def open_safetensors(file: Path) -> Contents:
    try:
        header = safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise damaged(file, error) from error
    opened = functools.cache(lambda: safe_open(file, framework="pt"))

    def stored(key: str) -> Stored:
        return Stored(tuple(header.get_slice(key).get_shape()), lambda: opened().get_tensor(key))

    tensors = {key: stored(key) for key in header.keys()}  # noqa: SIM118 (it is no dict)
    # save_model keeps one of two tied tensors, often lm_head and not wte, and notes the other in the metadata.
    tied = {dropped: tensors[kept] for dropped, kept in (header.metadata() or {}).items() if kept in tensors}
    return Contents(tied | tensors)


def open_pickle(file: Path, mmap: bool) -> Contents:
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # they only foretell the errors below
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)|(TorchScript archive)|Unsupported operand", str(error)):
            raise UsageError(
                f"{file.name} holds a {refused[1] or refused[2] or 'pickle protocol that weights_only cannot read'}, "
                "and only tensors and plain data are loaded, since a pickle can run code. "
                "Save the weights alone: torch.save(model.state_dict(), path)."
            ) from error
        raise damaged(file, error) from error

    def within(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Stored]]:
        if isinstance(value, torch.Tensor):
            yield ".".join(keys), Stored(tuple(value.shape), value.detach)
        elif isinstance(value, Mapping) and len(keys) <= NESTING:
            for key, item in value.items():
                yield from within(item, (*keys, str(key)))

    model_args = saved.get("model_args") if isinstance(saved, Mapping) else None
    return Contents(dict(within(saved, ())), model_args if isinstance(model_args, Mapping) else None)
