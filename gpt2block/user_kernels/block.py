"""What a user's whole block is, in either language."""

from collections.abc import Callable

from torch import Tensor

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import BLOCK, STEPS
from gpt2block.core.spec import ForwardContext, Span, Spec, Weights

Forward = Callable[[Tensor], Tensor]  # takes and gives (batch, seq, width)


def whole_block(
    name: str,
    prepare: Callable[[dict[str, Tensor], Spec], tuple[Forward, object]],
    steps: tuple[str, ...],
    weights: Weights,
    spec: Spec,
) -> Span:
    """With its first two arguments bound, an `Impl.fuse`.

    `prepare` gets the weights as the block's state dict. It gives the function to call, and what it made of them.
    """
    if steps != STEPS:
        raise UsageError(f"{name} runs the whole block, so no stage can be swapped into it. Leave one of them out.")
    if stage := next((stage for stage, given in spec.params.items() if given and stage != BLOCK), None):
        raise UsageError(f"{name} runs the whole block, so its tunables are params.block.NAME, not params.{stage}.")
    pairs = (pair for step in STEPS for pair in zip(spec.family.parameters[step], weights[step], strict=True))
    forward, packed = prepare({key: tensor for key, tensor in pairs if tensor is not None}, spec)
    weights.keep(packed)

    def run(value: Tensor, residual: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        if context.positions is not None:
            raise Unsupported(f"{name} runs the whole block, so it takes no positions. Swap stages in, as in qkv=FILE.")
        out = forward(value.contiguous().view(context.batch, context.seq, -1)).flatten(0, 1)
        return out, out

    return Span(STEPS, name, run, from_file=True)
