# --- *
# Weights are (out, in), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
# A bias or a head's norm that the block does not have is None.
# On a CPU the kernels run in Triton's interpreter, which is slow but checks them.
# --- qkv
import torch

# --- *
import triton
import triton.language as tl


# --- layernorm
@triton.jit
def rms_norm_kernel(x, weight, out, width, eps, BLOCK: tl.constexpr):
    """One program normalises one row, in fp32. No mean is subtracted."""
    column = tl.arange(0, BLOCK)
    inside, offsets = column < width, tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, row / tl.sqrt(tl.sum(row * row) / width + eps) * tl.load(weight + column, inside), inside)


def rms_norm(x, norm_weight, eps, num_warps=4):
    """x is (rows, width)."""
    (rows, width), out = x.shape, x.new_empty(x.shape)
    rms_norm_kernel[(rows,)](
        x.contiguous(), norm_weight, out, width, eps, triton.next_power_of_2(width), num_warps=num_warps
    )
    return out


# --- qkv proj mlp
@triton.jit
def linear_kernel(x, weight, bias, gate, residual, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """One program computes a BM x BN tile of the (M, N) output, summing over K in steps of BK."""
    row = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        depth = first + tl.arange(0, BK)
        a = tl.load(x + row * K + depth[None, :], (row < M) & (depth[None, :] < K), 0.0)
        b = tl.load(weight + column * K + depth[:, None], (depth[:, None] < K) & (column < N), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")  # the default would round fp32 to TF32
    at, inside = row * N + column, (row < M) & (column < N)
    if bias is not None:
        total += tl.load(bias + column, column < N)
    if gate is not None:  # SwiGLU
        gates = tl.load(gate + at, inside).to(tl.float32)
        total *= gates * tl.sigmoid(gates)
    if residual is not None:
        total += tl.load(residual + at, inside)
    tl.store(out + at, total, inside)


def linear(x, weight, tile, bias=None, gate=None, residual=None):
    (M, K), N = x.shape, len(weight)
    out, grid = x.new_empty(M, N), (triton.cdiv(M, tile[0]), triton.cdiv(N, tile[1]))
    linear_kernel[grid](x.contiguous(), weight.contiguous(), bias, gate, residual, out, M, N, K, *tile)
    return out


# --- qkv
@triton.jit
def rope_kernel(x, norm, inv_freq, positions, heads, half, eps, scale, BH: tl.constexpr, BD: tl.constexpr):
    """One program turns the heads of one token in place. Feature i goes with feature i + half, not with i + 1."""
    head, feature = tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    at, inside = (
        x + (tl.program_id(0).to(tl.int64) * heads + head) * 2 * half + feature,
        (head < heads) & (feature < half),
    )
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + half, inside, 0.0).to(tl.float32)
    if norm is not None:
        rms = tl.sqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * half) + eps)
        first *= tl.load(norm + feature, feature < half) / rms
        second *= tl.load(norm + half + feature, feature < half) / rms
    angle = tl.load(positions + tl.program_id(0)) * tl.load(inv_freq + feature, feature < half, 0.0)
    cos, sin = scale * tl.cos(angle), scale * tl.sin(angle)
    tl.debug_barrier()  # several threads can hold one element, and all must have read it
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + half, second * cos + first * sin, inside)


def qkv_rope(
    x,
    q_weight,
    k_weight,
    v_weight,
    q_bias,
    k_bias,
    v_bias,
    q_norm,
    k_norm,
    inv_freq,
    positions,
    eps,
    rope_scale,
    block_m=64,
    block_n=128,
    block_k=32,
):
    """From (rows, width) to rows of the queries, then the keys, then the values. positions is int32 (rows,)."""
    tile, half = (block_m, block_n, block_k), len(inv_freq)
    q, k, v = linear(x, q_weight, tile, q_bias), linear(x, k_weight, tile, k_bias), linear(x, v_weight, tile, v_bias)
    for rows, norm in ((q, q_norm), (k, k_norm)):
        heads = rows.shape[1] // (2 * half)
        padded = triton.next_power_of_2(heads), triton.next_power_of_2(half)
        rope_kernel[(len(x),)](rows, norm, inv_freq, positions, heads, half, eps, rope_scale, *padded)
    return torch.cat([q, k, v], 1)  # a first gain: write all three into one buffer


# --- attention
@triton.jit
def attention_kernel(
    q,
    k,
    v,
    out,
    seq,
    heads,
    group,
    dim,
    scale,
    CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
):
    """One program takes BM queries of one head through the keys, BN at a time, with a running softmax."""
    row, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    query, feature = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
    width = heads * dim
    head_at = row * seq * width + head * dim + feature
    kv_at = (row * seq * heads + head) // group * dim + feature  # query head h reads KV head h // group
    queries = tl.load(q + head_at + query * width, (query < seq) & (feature < dim), 0.0)
    peak = tl.full((BM, 1), float("-inf"), tl.float32)  # the largest score so far
    mass = tl.zeros((BM, 1), tl.float32)  # the sum of exp(score - peak)
    total = tl.zeros((BM, BD), tl.float32)
    end = tl.minimum(seq, (tl.program_id(1) + 1) * BM) if CAUSAL else seq
    for first in range(0, end, BN):
        key = first + tl.arange(0, BN)
        at, inside = kv_at + key[:, None] * (width // group), (key[:, None] < seq) & (feature < dim)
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


def grouped_attention(q, k, v, causal, scale, block_m=64, block_n=32):
    """q and the result are (batch, seq, heads, head_dim). k and v have kv_heads, and all three are strided views."""
    (batch, seq, heads, dim), out = q.shape, q.new_empty(q.shape)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()  # a first gain: pass the strides, and drop these copies
    grid, padded = (batch * heads, triton.cdiv(seq, block_m)), max(16, triton.next_power_of_2(dim))
    attention_kernel[grid](q, k, v, out, seq, heads, heads // k.shape[2], dim, scale, causal, block_m, block_n, padded)
    return out


# --- proj
def o_proj(x, o_weight, o_bias, residual, block_m=64, block_n=128, block_k=32):
    """x is (rows, heads * head_dim), and residual is (rows, width)."""
    return linear(x, o_weight, (block_m, block_n, block_k), o_bias, residual=residual.contiguous())


# --- mlp
def gated_mlp(x, gate_weight, up_weight, down_weight, residual, block_m=64, block_n=128, block_k=32):
    """x and residual are (rows, width)."""
    tile = block_m, block_n, block_k
    hidden = linear(x, up_weight, tile, gate=linear(x, gate_weight, tile))
    return linear(hidden, down_weight, tile, residual=residual.contiguous())


# --- layernorm+qkv
def rms_norm_qkv_rope(
    x,
    norm_weight,
    eps,
    q_weight,
    k_weight,
    v_weight,
    q_bias,
    k_bias,
    v_bias,
    q_norm,
    k_norm,
    inv_freq,
    positions,
    rope_scale,
    block_m=64,
    block_n=128,
    block_k=32,
):
    """Only this function is called: fuse at will. The normalised rows need never reach memory."""
    weights = q_weight, k_weight, v_weight, q_bias, k_bias, v_bias, q_norm, k_norm, inv_freq
    return qkv_rope(rms_norm(x, norm_weight, eps), *weights, positions, eps, rope_scale, block_m, block_n, block_k)


# --- attention+proj
def grouped_attention_o_proj(q, k, v, causal, scale, o_weight, o_bias, residual, block_m=64, block_n=32):
    """Only this function is called: fuse at will. The result is (batch * seq, width), as the residual is."""
    heads = grouped_attention(q, k, v, causal, scale, block_m, block_n)
    return o_proj(heads.view(len(residual), -1), o_weight, o_bias, residual)


# --- proj+layernorm
def o_proj_rms_norm(x, o_weight, o_bias, residual, norm_weight, eps, block_m=64, block_n=128, block_k=32):
    """Only this function is called: fuse at will. It returns the normalised rows, and the new residual."""
    residual = o_proj(x, o_weight, o_bias, residual, block_m, block_n, block_k)
    return rms_norm(residual, norm_weight, eps), residual


# --- layernorm+mlp
def rms_norm_gated_mlp(x, norm_weight, eps, gate_weight, up_weight, down_weight, block_m=64, block_n=128, block_k=32):
    """Only this function is called: fuse at will. x is the residual too."""
    return gated_mlp(rms_norm(x, norm_weight, eps), gate_weight, up_weight, down_weight, x, block_m, block_n, block_k)


# --- block
def llama_block(x, weights, eps, rope_scale, causal, scale):
    """x is (batch, seq, width), and weights is a decoder layer's state dict, with RoPE's frequencies.

    Only this function is called: fuse at will.
    """
    (batch, seq, _), rows, inv_freq = x.shape, x.flatten(0, 1), weights["rotary_emb.inv_freq"]
    linear = [weights.get(f"self_attn.{name}_proj.{kind}") for kind in ("weight", "bias") for name in "qkv"]
    norms = [weights.get(f"self_attn.{name}_norm.weight") for name in "qk"]
    positions = torch.arange(seq, dtype=torch.int32, device=x.device).repeat(batch)

    normal = rms_norm(rows, weights["input_layernorm.weight"], eps)
    qkv = qkv_rope(normal, *linear, *norms, inv_freq, positions, eps, rope_scale)
    q, k, v = (part.reshape(batch, seq, -1, 2 * len(inv_freq)) for part in qkv.split([*map(len, linear[:3])], 1))
    heads = grouped_attention(q, k, v, causal, scale).reshape(len(rows), -1)
    rows = o_proj(heads, weights["self_attn.o_proj.weight"], weights.get("self_attn.o_proj.bias"), rows)
    normal = rms_norm(rows, weights["post_attention_layernorm.weight"], eps)
    return gated_mlp(normal, *(weights[f"mlp.{name}_proj.weight"] for name in ("gate", "up", "down")), rows).view(
        x.shape
    )
