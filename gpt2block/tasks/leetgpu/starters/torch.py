"""A GPT-2 block in plain PyTorch, as an entry for LeetGPU. Check it with task=judge solution=FILE."""

import math

import torch
import torch.nn.functional as F

WIDTH, HEADS, INNER = 768, 12, 3072
# Each layer's weight, in the order that they lie in `weights`. Its bias follows it. Matrices are (in, out).
SHAPES = ((WIDTH,), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH,), (WIDTH, INNER), (INNER, WIDTH))


def unpack(weights: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    parts = weights.split([size for shape in SHAPES for size in (math.prod(shape), shape[-1])])
    return [(parts[2 * i].view(shape), parts[2 * i + 1]) for i, shape in enumerate(SHAPES)]


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, x, weight)


def solve(x: torch.Tensor, output: torch.Tensor, weights: torch.Tensor, seq_len: int) -> None:
    ln_1, qkv, proj, ln_2, fc, out = unpack(weights)
    mixed = linear(F.layer_norm(x, (WIDTH,), *ln_1), *qkv)
    q, k, v = mixed.view(1, seq_len, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(seq_len, WIDTH)  # with no mask
    stream = x + linear(attended, *proj)
    hidden = F.gelu(linear(F.layer_norm(stream, (WIDTH,), *ln_2), *fc), approximate="tanh")
    output.copy_(stream + linear(hidden, *out))
