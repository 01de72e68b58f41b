"""What the block, the verifier and the timers need of a KV cache, whatever its layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from gpt2block.core.dense_cache import DenseCache
from gpt2block.core.errors import require_choice
from gpt2block.core.family import Hyperparameters
from gpt2block.core.paged_cache import PagedCache
from gpt2block.core.spec import CacheFormat


class KVCache(Protocol):
    """Keys and values come and go as `(batch, tokens, kv_heads, head_dim)`. Nothing here reads the device."""

    layout: ClassVar[str]  # its key in CACHES, which implementations declare
    keywords: ClassVar[tuple[str, ...]]  # of a block's call, which hand it over
    past: Tensor  # int32 (batch,): how many positions each row has filled

    @property
    def scales(self) -> Sequence[float | Tensor]:
        """Of the keys and of the values, if they are quantised. `allocate` makes them tensors."""

    @classmethod
    def allocate(cls, like: Tensor, batch: int, capacity: int, hparams: Hyperparameters) -> Self:
        """An empty cache with the type and device of `like`. It takes the options of `CacheFormat` that it has."""

    @classmethod
    def from_arguments(cls, x: Tensor, hparams: Hyperparameters, **arguments: Any) -> Self:
        """From the keywords of a block's call on `x`. Raises UsageError for wrong shapes, types and devices."""

    def arguments(self) -> dict[str, Any]:
        """The values of `keywords`."""

    @property
    def capacity(self) -> int:
        """The most positions that a row can hold."""

    def append(self, k: Tensor, v: Tensor, launch: Callable[..., None] | None = None) -> tuple[Tensor, Tensor]:
        """Writes at most `capacity` tokens behind each row's `past`, which stays as it is.

        Gives each row's filled length, and whether it overflows. One that does is left alone, and its length is 0.
        With `launch`, the Triton kernel that a GPU would run goes there instead, to be compiled or interpreted.
        """

    def gather(self) -> tuple[Tensor, Tensor]:
        """Every position, for attention kernels that do not know the layout."""

    def scatter(self, k: Tensor, v: Tensor) -> None:
        """Overwrites every position."""


CACHES: dict[str, type[KVCache]] = {
    "dense": DenseCache,
    "paged": PagedCache,
}


def find_cache(layout: str) -> type[KVCache]:
    require_choice("cache", layout, CACHES)
    return CACHES[layout]


def allocate_cache(form: CacheFormat, like: Tensor, batch: int, capacity: int, hparams: Hyperparameters) -> KVCache:
    options = {name: value for name, value in form._asdict().items() if value and name != "layout"}
    return find_cache(form.layout).allocate(like, batch, capacity, hparams, **options)


def cache_in(arguments: Mapping[str, Any], x: Tensor, hparams: Hyperparameters) -> KVCache | None:
    """The cache that a block's call passes, if any. Its layout is the first that has all the keywords given."""
    given = [keyword for keyword, value in arguments.items() if value is not None]
    if not given:
        return None
    layouts = [layout for layout in CACHES.values() if all(keyword in layout.keywords for keyword in given)]
    if not layouts:
        raise TypeError(
            f"No cache layout takes {' with '.join(given)}. A dense one takes kv and past, and a paged one pages too."
        )
    return layouts[0].from_arguments(x, hparams, **arguments)
