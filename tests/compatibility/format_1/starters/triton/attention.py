# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
# On a CPU the kernels run in Triton's interpreter, which is slow but checks them.
import triton
import triton.language as tl


@triton.jit
def attention_kernel(
    q, k, v, out, seq, heads, dim, scale, CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr
):
    """One program takes BM queries of one head through the keys, BN at a time, with a running softmax."""
    row, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    query, feature = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
    width = heads * dim
    head_at = row * seq * width + head * dim + feature
    queries = tl.load(q + head_at + query * width, (query < seq) & (feature < dim), 0.0)
    peak = tl.full((BM, 1), float("-inf"), tl.float32)  # the largest score so far
    mass = tl.zeros((BM, 1), tl.float32)  # the sum of exp(score - peak)
    total = tl.zeros((BM, BD), tl.float32)
    end = tl.minimum(seq, (tl.program_id(1) + 1) * BM) if CAUSAL else seq
    for first in range(0, end, BN):
        key = first + tl.arange(0, BN)
        at, inside = head_at + key[:, None] * width, (key[:, None] < seq) & (feature < dim)
        scores = scale * tl.dot(queries, tl.trans(tl.load(k + at, inside, 0.0)), input_precision="ieee")
        visible = key[None, :] < seq
        if CAUSAL:
            visible = visible & (key[None, :] <= query)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        shares, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        values = tl.load(v + at, inside, 0.0)
        total = tl.dot(shares.to(values.dtype), values, total * decay, input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(shares, 1)[:, None]
    tl.store(out + head_at + query * width, total / mass, (query < seq) & (feature < dim))


def attention(q, k, v, causal, scale, block_m=64, block_n=32):
    """q, k and v are strided (batch, seq, heads, head_dim) views, and the result has that shape."""
    (batch, seq, heads, dim), out = q.shape, q.new_empty(q.shape)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()  # a first gain: pass the strides, and drop these copies
    grid, padded = (batch * heads, triton.cdiv(seq, block_m)), max(16, triton.next_power_of_2(dim))
    attention_kernel[grid](q, k, v, out, seq, heads, dim, scale, causal, block_m, block_n, padded)
    return out
