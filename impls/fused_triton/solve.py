"""The block under LeetGPU's rules: fp32 in and out, no mask, and new weights in every call.

The GEMMs take fp16 operands, and their accumulators and the residual stream are fp32. One launch rounds and transposes
the four matrices. The rows have to be rounded too, so a LayerNorm is not folded: the kernel that would take its
statistics writes the normalised operand.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2block.impls.triton.flash import attend
from gpt2block.impls.triton.gemm import linear
from gpt2block.impls.triton.layer import Layer
from gpt2block.impls.triton.norm import launch_by_rows, layernorm
from gpt2block.impls.triton.primitives import await_previous_kernel, load_tile, store_tile
from gpt2block.impls.triton.tiles import for_gemm
from gpt2block.native.triton_launch import Card, card_of, launch

WIDTH, HEADS, INNER, EPS = 768, 12, 3072, 1e-5
# Each layer's weight, in the order that they lie in `weights`. Its bias follows it.
SHAPES = ((1, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (1, WIDTH), (WIDTH, INNER), (INNER, WIDTH))
EXACT_TOKENS = 32  # up to here attention averages too few rounding errors away, so the GEMMs are exact fp32
TIMED_TOKENS = 1024


def solve(x: Tensor, output: Tensor, weights: Tensor, seq_len: int) -> None:
    card = card_of(x.device)
    x = x.view(seq_len, WIDTH)
    matmul = "fp32" if seq_len <= EXACT_TOKENS or 0 < card.arch < 80 else "fp16"
    parts = weights.split([size for inputs, outputs in SHAPES for size in (inputs * outputs, outputs)])
    ln_1, *attention_layers, ln_2, fc, out = (
        Layer(parts[2 * i].view(shape), parts[2 * i + 1], "fp32") for i, shape in enumerate(SHAPES)
    )
    layers = [*attention_layers, fc, out]
    qkv, proj, fc, out = layers if matmul == "fp32" else in_fp16(layers, card)

    def normalised(rows: Tensor, norm: Layer) -> Tensor:
        operand = rows.new_empty(rows.shape, dtype=qkv.weight.dtype)
        launch_by_rows(layernorm, rows, (norm.weight, norm.bias, operand), EPS, {})
        return operand

    q, k, v = linear(normalised(x, ln_1), qkv).view(1, seq_len, 3, HEADS, -1).unbind(2)
    attended = attend(q, k, v, False, (WIDTH // HEADS) ** -0.5, matmul).view(seq_len, WIDTH)
    stream = linear(attended, proj, x, **residual_tile(card, proj))
    hidden = linear(normalised(stream, ln_2), fc, gelu=True)
    linear(hidden, out, stream, into=output.view(seq_len, WIDTH), **residual_tile(card, out))


def overlap(card: Card) -> dict[str, bool]:
    return {"OVERLAP": card.has_dependent_launch, "launch_pdl": card.has_dependent_launch}


def residual_tile(card: Card, layer: Layer) -> dict[str, Any]:
    """An fp16 tile for a GEMM whose residual and result are fp32. Those for many rows have no room for them."""
    if layer.matmul == "fp32":
        return {}
    return for_gemm(card, "fp16", TIMED_TOKENS, layer.weight.shape[1], WIDTH, True)._asdict()


def in_fp16(layers: Sequence[Layer], card: Card) -> list[Layer]:
    side = 64 if card.arch else 256  # the interpreter's time goes by the program
    sources = tuple(layer.weight for layer in layers)
    targets = tuple(source.new_empty(source.shape[::-1], dtype=torch.float16) for source in sources)
    launch(
        round_and_transpose,
        (sum(source.numel() for source in sources) // side**2,),
        sources[0].device,
        *(sources, targets, tuple(tuple(source.shape) for source in sources)),
        SIDE=side,
        **overlap(card),
    )
    return [Layer(target, layer.bias, "fp16") for target, layer in zip(targets, layers, strict=True)]


@triton.jit
def round_and_transpose(
    sources: tl.tuple, targets: tl.tuple, shapes: tl.tuple, SIDE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """A program takes one square of one matrix."""
    await_previous_kernel(OVERLAP)
    square = tl.program_id(0)
    for i in tl.static_range(len(sources)):
        rows, columns = shapes[i]
        across = columns // SIDE
        squares = rows // SIDE * across
        if (square >= 0) & (square < squares):
            row, column = square // across * SIDE, square % across * SIDE
            values = load_tile(sources[i], row, column, rows, columns, SIDE, SIDE, False)
            store_tile(targets[i], column, row, columns, rows, values.to(tl.float16).T, False)
        square -= squares
