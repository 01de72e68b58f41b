"""Finds and opens a checkpoint's weight files. Only a pickle, or reading a tensor, imports PyTorch."""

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
from gpt2block.results import documents

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, TOKENIZER, BPE_FILES = "config.json", "tokenizer.json", ("vocab.json", "merges.txt")
INDEX = ".index.json"
STANDARD = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
TRAINING_STATE = ("optimizer", "rng_state", "scaler", "scheduler", "training_args")  # what Trainer adds to a folder
SHARD = r"(.+)-(\d{1,5})-of-(\d{1,5})(\.\w+)"

ZIP, PICKLE, LFS_POINTER = b"PK\x03\x04", b"\x80", b"version https://git-lfs"  # how such files begin
NESTING = 3  # how deep in a training checkpoint's dicts the weights may lie
NAMES_SHOWN = 3


def some(names: list[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def standard_file(folder: Path) -> Path | None:
    """The weights or the index that `from_pretrained` would choose."""
    return next((folder / file for file in STANDARD if (folder / file).is_file()), None)


def chosen_file(name: str, path: Path) -> Path:
    """The file that `model=` means: a weights file, an index or a shard."""
    if not path.is_dir():
        return path
    if standard := standard_file(path):
        return standard
    found = [
        file
        for file in sorted(path.iterdir())
        if file.suffix in SUFFIXES and file.is_file() and not file.name.startswith((".", *TRAINING_STATE))
    ]
    firsts = sorted({shards(file)[0].name for file in found})
    if not firsts:
        raise UsageError(
            f"model={name} holds no weights file ({', '.join(SUFFIXES)}). "
            "Give a folder written by save_pretrained, or the file itself."
        )
    if len(firsts) > 1:
        raise UsageError(
            f"model={name} holds several checkpoints: {', '.join(firsts)}. Give one, as in model={path / firsts[0]}."
        )
    return path / firsts[0]


def weight_map(index: Path) -> dict[str, Path]:
    """Each tensor's shard."""
    try:
        listed = documents.parse(documents.read(index))["weight_map"]
        return {key: index.with_name(shard) for key, shard in listed.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{index.name} has no readable weight_map ({error}). Download or save it again.") from error


def shards(file: Path, is_needed: Callable[[str], bool] = lambda key: True) -> list[Path]:
    """The files of the checkpoint that `file` is, lists or belongs to, whether they exist or not."""
    if file.name.endswith(INDEX):
        return sorted({shard for key, shard in weight_map(file).items() if is_needed(key)})
    if match := re.fullmatch(SHARD, file.name):
        stem, number, count, suffix = match.groups()
        names = [f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in range(1, int(count) + 1)]
        if file.name in names:
            return [file.with_name(shard) for shard in names]
    return [file]


def weight_files(name: str, path: Path) -> list[Path]:
    files = shards(chosen_file(name, path))
    if missing := [file.name for file in files if not file.is_file()]:
        raise UsageError(f"model={name} lacks {some(missing)}. Put all {len(files)} shards in one folder.")
    return files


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
