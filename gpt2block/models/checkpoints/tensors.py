"""Reads a checkpoint's tensors on demand, under the keys that the body of Hugging Face's model gives them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2block.core.errors import UsageError
from gpt2block.core.family import ModelLayout
from gpt2block.models.checkpoints.files import INDEX, Stored, chosen_file, open_file, some, weight_files, weight_map

if TYPE_CHECKING:
    from torch import Tensor

HEAD = "lm_head.weight"  # which lies outside the body
UNUSED = ("rotary_emb.inv_freq",)  # older code saves it in every block


class TensorReader:
    name: str
    layers: Sequence[int]
    has_embeddings: bool
    has_biases = True
    ties_head = False  # it reads no head but the embeddings
    _tensors: Mapping[str, Stored | Callable[[], Stored]]

    def tensor(self, key: str, shape: tuple[int | None, ...]) -> Tensor:
        """None in `shape` stands for any size."""
        self._checked(key, shape)
        tensor = self._stored(key).read()
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UsageError(
                f"model={self.name} has {key} in {tensor.dtype}, and floats of 16 bits or more are needed. "
                "Give the checkpoint from before it was quantised."
            )
        return tensor.T if self._is_transposed(key) else tensor

    def require_no_others(self, prefix: str, known: Collection[str]) -> None:
        """Refuses a block that holds more than these tensors, unless that was checked on opening."""

    def _is_transposed(self, key: str) -> bool:
        return False

    def _stored(self, key: str) -> Stored:
        if key not in self._tensors:
            raise UsageError(f"model={self.name} has no tensor {key}. Give a whole checkpoint.")
        return stored if isinstance(stored := self._tensors[key], Stored) else stored()

    def _checked(self, key: str, shape: tuple[int | None, ...]) -> tuple[int, ...]:
        """The tensor's shape as Hugging Face has it, if that is `shape`."""
        order = -1 if self._is_transposed(key) else 1
        found, wanted = self._stored(key).shape, shape[::order]
        if len(found) != len(wanted) or any(want not in (None, got) for got, want in zip(found, wanted, strict=True)):
            expected = str(wanted).replace("None", "any")
            raise UsageError(
                f"model={self.name} has {key} of shape {found}, and its architecture calls for {expected}. "
                "Check that the weights, and any config.json beside them, belong together."
            )
        return found[::order]


class PretrainedReader(TensorReader):
    """For what `save_pretrained` writes. With an index, a shard is opened only once a tensor in it is wanted."""

    def __init__(self, name: str, path: Path, layout: ModelLayout) -> None:
        self.name = name
        self._open = functools.cache(open_file)
        if (chosen := chosen_file(name, path)).name.endswith(INDEX):
            files = weight_map(chosen)
        else:
            files = {key: file for file in weight_files(name, path) for key in self._open(file).tensors}
        self._tensors = {
            key.removeprefix(f"{layout.body}."): functools.partial(self._in_file, key, file)
            for key, file in files.items()
        }
        numbers = (re.match(rf"{layout.blocks}\.(\d+)\.", key) for key in self._tensors)
        self.layers = sorted({int(number[1]) for number in numbers if number})
        if not self.layers:
            raise UsageError(
                f"model={name} holds {some(list(files)) or 'no named tensors'}, and nothing like "
                f"{layout.body}.{layout.blocks}.0.*. Give a folder written by save_pretrained."
            )
        self.has_embeddings = f"{layout.embeddings}.weight" in self._tensors

    def require_no_others(self, prefix: str, known: Collection[str]) -> None:
        own = (key for key in self._tensors if key.startswith(prefix) and not key.endswith(UNUSED))
        if foreign := [key for key in own if key.removeprefix(prefix) not in known]:
            raise UsageError(
                f"model={self.name} has {some(foreign)}, which its config does not call for. "
                "Correct the config, or merge any adapters into the weights."
            )

    def _in_file(self, key: str, file: Path) -> Stored:
        if not file.is_file() or key not in self._open(file).tensors:
            raise UsageError(f"model={self.name} lacks the {file.name} that holds {key}. Put it beside the index.")
        return self._open(file).tensors[key]


def needed_for(layer: int, layout: ModelLayout) -> Callable[[str], bool]:
    """Whether a saved key belongs to that block, or to what makes its input."""

    def is_needed(key: str) -> bool:
        number = re.search(rf"\b{layout.blocks}\.(\d+)\.", key)
        return int(number[1]) <= layer if number else key.endswith(f"{layout.embeddings}.weight")

    return is_needed
