"""A GPT-2 block in plain fp32 Triton, as an entry for LeetGPU. Check it with task=judge solution=FILE."""

import torch
import triton
import triton.language as tl

WIDTH, HEADS, INNER = 768, 12, 3072
TILE = 64
# Each layer's inputs and outputs, in the order that they lie in `weights`: an (in, out) matrix, and then a bias.
LAYERS = ((1, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (1, WIDTH), (WIDTH, INNER), (INNER, WIDTH))


@triton.jit
def layernorm(x: tl.tensor, layer: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> None:
    """A program takes one row."""
    columns = tl.arange(0, PADDED)
    at, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, inside, 0.0)
    centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + 1e-5)
    tl.store(out + at, normal * tl.load(layer + columns, inside) + tl.load(layer + WIDTH + columns, inside), inside)


@triton.jit
def linear(
    x: tl.tensor,
    layer: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one tile of the output. TF32, which is `tl.dot`'s default, would miss the tolerance."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, IN, TILE // 2):
        depth = first + tl.arange(0, TILE // 2)
        a = tl.load(x + rows * IN + depth[None, :], rows < tokens, 0.0)
        total = tl.dot(a, tl.load(layer + depth[:, None] * OUT + columns), total, input_precision="ieee")
    total += tl.load(layer + IN * OUT + columns)
    if GELU:  # the tanh form, written as a sigmoid
        total *= tl.sigmoid(1.5957691216 * (total + 0.044715 * total * total * total))
    if residual is not None:
        total += tl.load(residual + rows * OUT + columns, rows < tokens)
    tl.store(out + rows * OUT + columns, total, rows < tokens)


@triton.jit
def attention(
    qkv: tl.tensor, out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, HEAD: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A program takes a tile of one head's queries through all the keys, with a running softmax and no mask."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    features = tl.program_id(1) * HEAD + tl.arange(0, HEAD)[None, :]
    q = tl.load(qkv + rows * 3 * WIDTH + features, rows < tokens, 0.0) * HEAD**-0.5
    largest, total = tl.full((TILE, 1), float("-inf"), tl.float32), tl.zeros((TILE, 1), tl.float32)
    weighted = tl.zeros((TILE, HEAD), tl.float32)
    for first in range(0, tokens, TILE):
        keys = first + tl.arange(0, TILE)
        at, inside = qkv + keys[:, None] * 3 * WIDTH + features, keys[:, None] < tokens
        scores = tl.dot(q, tl.load(at + WIDTH, inside, 0.0).T, input_precision="ieee")
        scores = tl.where(keys[None, :] < tokens, scores, float("-inf"))
        previous, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        shares, decay = tl.exp(scores - largest), tl.exp(previous - largest)
        total = total * decay + tl.sum(shares, 1, keep_dims=True)
        weighted = tl.dot(shares, tl.load(at + 2 * WIDTH, inside, 0.0), weighted * decay, input_precision="ieee")
    tl.store(out + rows * WIDTH + features, weighted / total, rows < tokens)


def solve(x: torch.Tensor, output: torch.Tensor, weights: torch.Tensor, seq_len: int) -> None:
    ln_1, qkv, proj, ln_2, fc, out = weights.split([(inputs + 1) * outputs for inputs, outputs in LAYERS])
    normal, mixed, attended, stream, hidden = (x.new_empty(seq_len, n * WIDTH) for n in (1, 3, 1, 1, 4))
    down, padded, short = triton.cdiv(seq_len, TILE), triton.next_power_of_2(WIDTH), TILE // 2

    layernorm[(seq_len,)](x, ln_1, normal, WIDTH, padded)
    linear[(down, 3 * WIDTH // TILE)](normal, qkv, None, mixed, seq_len, WIDTH, 3 * WIDTH, False, TILE)
    attention[(triton.cdiv(seq_len, short), HEADS)](mixed, attended, seq_len, WIDTH, WIDTH // HEADS, short)
    linear[(down, WIDTH // TILE)](attended, proj, x, stream, seq_len, WIDTH, WIDTH, False, TILE)
    layernorm[(seq_len,)](stream, ln_2, normal, WIDTH, padded)
    linear[(down, INNER // TILE)](normal, fc, None, hidden, seq_len, WIDTH, INNER, True, TILE)
    linear[(down, WIDTH // TILE)](hidden, out, stream, output, seq_len, INNER, WIDTH, False, TILE)
