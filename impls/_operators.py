"""The fused operators that lie between a Llama block's GEMMs, as CUDA and Triton both offer them.

They compute in fp32, whatever the storage type.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from gpt2block.core.errors import Unsupported

Pair = tuple[Tensor, Tensor]
LONGEST = {"width": 16_384, "keys": 32_768}  # of a row that is summed over, since a CTA holds it in its registers


def require_row(name: str, size: int) -> None:
    if size > LONGEST[name]:
        raise Unsupported(f"The fused operators take {name} up to {LONGEST[name]:,}, not {size:,}. Use PyTorch's.")


class Rotation(NamedTuple):
    positions: Tensor  # int32 (tokens,)
    inv_freq: Tensor  # fp32 (head_dim / 2,)
    scale: float = 1.0
    q_norm: Tensor | None = None  # (head_dim,): the weight of an RMSNorm of each head, which comes first
    k_norm: Tensor | None = None
    eps: float = 0.0


class Operators(Protocol):
    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Pair:
        """The RMSNorm of the sum of these `(rows, width)`, and that sum."""

    def rope(self, given: Pair, out: Pair, rotation: Rotation) -> None:
        """Of queries and keys, each `(tokens, heads, head_dim)` with contiguous heads. `out` may be `given`."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """Of two `(rows, inner)` with any stride between their rows."""

    def masked_softmax(self, scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        """Of `(batch, heads, seq, keys)`, over the keys that a boolean mask of that shape leaves. With none, zeros.

        Under `causal`, the last query sits at the last key.
        """
