# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
# On a CPU the kernels run in Triton's interpreter, which is slow but checks them.
import triton
import triton.language as tl


@triton.jit
def layernorm_kernel(x, weight, bias, out, width, eps, BLOCK: tl.constexpr):
    """One program normalises one row, in fp32."""
    column = tl.arange(0, BLOCK)
    inside, offsets = column < width, tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    normal = centred / tl.sqrt(tl.sum(centred * centred) / width + eps)
    tl.store(out + offsets, normal * tl.load(weight + column, inside) + tl.load(bias + column, inside), inside)


def layernorm(x, weight, bias, eps, num_warps=4):
    """x is (rows, width)."""
    (rows, width), out = x.shape, x.new_empty(x.shape)
    size = triton.next_power_of_2(width)
    layernorm_kernel[(rows,)](x.contiguous(), weight, bias, out, width, eps, size, num_warps=num_warps)
    return out
