"""Reads a checkpoint's tensors on demand, under the names that `GPT2Model` gives them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpt2block.job import Refusal

Entries = Iterator[tuple[str, Callable[[], Tensor]]]


def safetensors_entries(file: Path) -> Entries:
    try:
        opened = safe_open(file, framework="pt")
    except (SafetensorError, OSError) as error:
        raise Refusal(f"{file.name} cannot be read ({error}). Download or save it again.") from error
    for key in opened.keys():  # noqa: SIM118 (it is no dict)
        yield key, functools.partial(opened.get_tensor, key)


FORMATS: Mapping[str, Callable[[Path], Entries]] = {"*.safetensors": safetensors_entries}  # by preference


class Checkpoint:
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        for pattern, entries in FORMATS.items():
            if files := sorted(folder.glob(pattern)):
                self._readers = {k.removeprefix("transformer."): read for file in files for k, read in entries(file)}
                return
        raise Refusal(f"model={name} holds no {' or '.join(FORMATS)}. Give a folder written by save_pretrained.")

    def tensor(self, key: str, shape: tuple[int | None, ...]) -> Tensor:
        """None in `shape` stands for any size."""
        if key not in self._readers:
            raise Refusal(f"model={self._name} has no tensor {key}. Give a whole GPT-2 checkpoint.")
        tensor = self._readers[key]()
        sizes = tuple(tensor.shape)
        if len(sizes) != len(shape) or any(want not in (None, got) for got, want in zip(sizes, shape, strict=True)):
            raise Refusal(
                f"model={self._name} has {key} of shape {sizes}, and its config.json calls for {shape}. "
                "Give a folder whose config and weights belong together."
            )
        return tensor
