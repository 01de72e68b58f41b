# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
# On a CPU the kernels run in Triton's interpreter, which is slow but checks them.
import triton
import triton.language as tl


@triton.jit
def linear_kernel(
    x, weight, bias, residual, out, M, N, K, GELU: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """One program computes a BM x BN tile of the (M, N) output, summing over K in steps of BK."""
    row = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        depth = first + tl.arange(0, BK)
        a = tl.load(x + row * K + depth[None, :], (row < M) & (depth[None, :] < K), 0.0)
        b = tl.load(weight + depth[:, None] * N + column, (depth[:, None] < K) & (column < N), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")  # the default would round fp32 to TF32
    total += tl.load(bias + column, column < N)
    if GELU:  # the tanh form, as 0.5 * (1 + tanh(z)) is sigmoid(2 * z)
        total *= tl.sigmoid(1.5957691216057308 * (total + 0.044715 * total * total * total))
    inside = (row < M) & (column < N)
    if residual is not None:
        total += tl.load(residual + row * N + column, inside)
    tl.store(out + row * N + column, total, inside)


def linear(x, weight, bias, residual, tile, gelu=False):
    (M, K), N = x.shape, weight.shape[1]
    out, grid = x.new_empty(M, N), (triton.cdiv(M, tile[0]), triton.cdiv(N, tile[1]))
    linear_kernel[grid](x.contiguous(), weight.contiguous(), bias, residual, out, M, N, K, gelu, *tile)
    return out


def mlp(x, fc_weight, fc_bias, out_weight, out_bias, residual, block_m=64, block_n=128, block_k=32):
    """x and residual are (rows, width)."""
    tile = block_m, block_n, block_k
    hidden = linear(x, fc_weight, fc_bias, None, tile, gelu=True)
    return linear(hidden, out_weight, out_bias, residual.contiguous(), tile)
