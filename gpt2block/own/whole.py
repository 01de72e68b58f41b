"""What a user's whole block is, in either language."""

from collections.abc import Callable

from torch import Tensor

from gpt2block.contract import STEPS, Shape, Span, Spec, Weights
from gpt2block.own.files import BLOCK, KernelFile

LAYERS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def named_weights(weights: Weights) -> dict[str, Tensor]:
    """Under the keys of a `GPT2Block`'s state dict, in the order that the block uses them."""
    names = (f"{layer}.{kind}" for layer in LAYERS for kind in ("weight", "bias"))
    return dict(zip(names, (tensor for step in STEPS for tensor in weights.of(step)), strict=True))


def require_alone(file: KernelFile, steps: tuple[str, ...], spec: Spec) -> None:
    if steps != STEPS:
        raise ValueError(f"{file} runs the whole block, so no stage can be swapped into it. Leave one of them out.")
    if stage := next((stage for stage, given in spec.params.items() if given and stage != BLOCK), None):
        raise ValueError(f"{file} runs the whole block, so its tunables are params.block.NAME, not params.{stage}.")


def span(file: KernelFile, forward: Callable[[Tensor], Tensor]) -> Span:
    """`forward` takes and gives `(batch, seq, width)`."""

    def run(value: Tensor, residual: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        out = forward(value.contiguous().view(shape.batch, shape.seq, -1)).flatten(0, 1)
        return out, out

    return Span(STEPS, file, run)
