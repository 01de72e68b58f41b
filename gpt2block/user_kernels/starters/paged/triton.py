import triton
import triton.language as tl


# --- attention
@triton.jit
def paged_kernel(
    q,
    k,
    v,
    out,
    pages,
    start,
    length,
    k_strides,
    v_strides,
    sizes,
    scale,
    CAUSAL: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
):
    """One program takes one query of one head through its row's keys, BN at a time, with a running softmax."""
    seq, heads, group, dim, most_pages, page_count, page_size = sizes
    index, feature = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    row, token, kv_head = index // heads // seq, index // heads % seq, index % heads // group
    query = tl.load(q + index * dim + feature, feature < dim, 0.0).to(tl.float32)
    end = tl.minimum(tl.load(length + row), most_pages * page_size)
    if CAUSAL:
        end = tl.minimum(end, tl.maximum(end - seq, 0) + token.to(tl.int32) + 1)
    peak, mass, total = float("-inf"), 0.0, tl.zeros((1, BD), tl.float32)
    for first in range(0 if start is None else tl.maximum(tl.load(start + row), 0), end, BN):
        key = first + tl.arange(0, BN)[:, None]
        page = tl.load(pages + row * most_pages + key // page_size, key < end, -1).to(tl.int64)
        slot, inside = key % page_size, (page >= 0) & (page < page_count) & (feature < dim)
        keys = tl.load(
            k + page * k_strides[0] + slot * k_strides[1] + kv_head * k_strides[2] + feature * k_strides[3], inside, 0.0
        )
        values = tl.load(
            v + page * v_strides[0] + slot * v_strides[1] + kv_head * v_strides[2] + feature * v_strides[3], inside, 0.0
        )
        scores = tl.where(key < end, scale * tl.sum(query * keys.to(tl.float32), 1)[:, None], float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        shares, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(shares * values.to(tl.float32), 0)[None, :]
        peak, mass = new_peak, mass * decay + tl.sum(shares)
    tl.store(out + index * dim + feature, total / tl.where(mass == 0, 1.0, mass), feature < dim)


def paged_attention(q, k, v, pages, causal, scale, *, start, length, kv_scales=None, block_n=32):
    """k and v are (pages, page_size, kv_heads, head_dim) pools that already have the new tokens.

    Row b's valid keys run from start[b], or 0 if that is None, up to length[b]. Other slots and entries of the table
    may hold anything. The last query sits at the last valid key. kv_scales is given for an FP8 cache.
    """
    (batch, seq, heads, dim), (k_scale, v_scale) = q.shape, kv_scales or (1, 1)
    queries = (q.float() * k_scale).contiguous()
    out, counts = queries.new_empty(q.shape), [None if each is None else each.contiguous() for each in (start, length)]
    sizes = seq, heads, heads // k.shape[2], dim, pages.shape[1], *k.shape[:2]
    tensors = queries, k, v, out, pages.contiguous(), *counts
    grid = (batch * seq * heads,)  # a first gain: read each KV head once for all its query heads, and split long rows
    paged_kernel[grid](*tensors, k.stride(), v.stride(), sizes, scale, causal, block_n, triton.next_power_of_2(dim))
    return (out * v_scale).to(q.dtype)
