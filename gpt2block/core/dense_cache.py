"""The dense KV cache: two `(batch, kv_heads, capacity, head_dim)` tensors, as Hugging Face keeps them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.family import Hyperparameters
from gpt2block.core.masking import check_counts, described, is_like


@dataclass
class DenseCache:
    layout: ClassVar[str] = "dense"
    keywords: ClassVar[tuple[str, ...]] = ("kv", "past")
    scales: ClassVar[tuple[()]] = ()
    k: Tensor
    v: Tensor
    past: Tensor

    @classmethod
    def allocate(cls, like: Tensor, batch: int, capacity: int, hparams: Hyperparameters) -> Self:
        shape = batch, hparams.kv_heads, capacity, hparams.head_dim
        return cls(like.new_zeros(shape), like.new_zeros(shape), like.new_zeros(batch, dtype=torch.int32))

    @classmethod
    def from_arguments(cls, x: Tensor, hparams: Hyperparameters, **arguments: Any) -> Self:
        kv, past = arguments["kv"], arguments["past"]
        if kv is None or past is None:
            raise UsageError("kv= and past= go together: the cache, and how many of its positions each row has filled.")
        check_counts("past", past, x)
        if not isinstance(kv, tuple | list) or len(kv) != 2:
            raise UsageError(f"kv= takes a pair of tensors, and got {described(kv)}. Pass kv=(k, v).")
        k, v = kv
        capacity = k.shape[2] if isinstance(k, Tensor) and k.dim() == 4 else None
        shape = (x.shape[0], hparams.kv_heads, capacity, hparams.head_dim)
        if not (is_like(k, shape, x.dtype, x.device) and is_like(v, shape, x.dtype, x.device)):
            raise UsageError(
                f"kv= takes two ({shape[0]}, {shape[1]}, capacity, {shape[3]}) {x.dtype} tensors of one capacity on "
                f"{x.device}, and got {described(k)} and {described(v)}."
            )
        return cls(k, v, past)

    def arguments(self) -> dict[str, Any]:
        return {"kv": (self.k, self.v), "past": self.past}

    @property
    def capacity(self) -> int:
        return self.k.shape[2]

    def append(self, k: Tensor, v: Tensor, launch: Callable[..., None] | None = None) -> tuple[Tensor, Tensor]:
        if not launch and (torch.compiler.is_compiling() or not runs_triton(k.device)):
            return self.append_with_pytorch(k, v)
        from gpt2block.core.append_kernel import append, launch_on_gpu

        return append(k, v, (self.k, self.v), self.past, launch or launch_on_gpu)

    def append_with_pytorch(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        batch, seq = k.shape[:2]
        overflows = (self.past < 0) | (self.past > self.capacity - seq)
        slots = self.past.masked_fill(overflows, 0)[:, None] + torch.arange(seq, device=k.device)
        rows = torch.arange(batch, device=k.device)[:, None]
        for cached, new in ((self.k, k), (self.v, v)):  # an overflowing row gets its own first slots back
            cached[rows, :, slots] = torch.where(overflows[:, None, None, None], cached[rows, :, slots], new)
        return (self.past + seq).masked_fill(overflows, 0), overflows

    def gather(self) -> tuple[Tensor, Tensor]:
        return self.k.transpose(1, 2), self.v.transpose(1, 2)

    def scatter(self, k: Tensor, v: Tensor) -> None:
        self.k.copy_(k.transpose(1, 2))
        self.v.copy_(v.transpose(1, 2))


@functools.cache
def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
