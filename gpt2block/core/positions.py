"""The position of each token, for RoPE."""

import torch
from torch import Tensor

from gpt2block.core.errors import UsageError
from gpt2block.core.masking import described, is_like
from gpt2block.core.spec import ForwardContext, Spec, Weights

COUNTED = 4096  # a longer call can afford a launch to count


class Positions:
    """One row without a cache, and one token behind a cache, cost no launch."""

    def __init__(self, weights: Weights) -> None:
        self._counted = weights.keep(torch.arange(COUNTED, dtype=torch.int32, device=weights["qkv"][0].device))

    def of(self, context: ForwardContext) -> Tensor:
        """Contiguous int32 `(batch * seq,)`."""
        batch, seq, metadata, positions = context
        if positions is None:
            counted = self._counted
            positions = counted[:seq] if seq <= COUNTED else torch.arange(seq, dtype=torch.int32, device=counted.device)
            if metadata is not None and metadata.cache is not None:
                past = metadata.cache.past[:, None]
                positions = past if seq == 1 else past + positions
        return positions.expand(batch, seq).contiguous().view(-1)


def check_positions(positions: Tensor, x: Tensor, spec: Spec) -> None:
    if not spec.family.takes_positions:
        raise UsageError(f"positions= is for RoPE, which {spec.family.name} blocks do not have. Leave it out.")
    if not is_like(positions, shape := tuple(x.shape[:2]), torch.int32, x.device):
        raise UsageError(
            f"positions= takes a {shape} torch.int32 tensor on {x.device}, and got {described(positions)}. "
            f"From Hugging Face's, make one with position_ids.int().expand{shape}."
        )
