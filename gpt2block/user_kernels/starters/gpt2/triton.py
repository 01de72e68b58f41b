# --- *
# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
# On a CPU the kernels run in Triton's interpreter, which is slow but checks them.
import triton
import triton.language as tl


# --- layernorm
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


# --- qkv proj mlp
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


# --- qkv
def qkv(x, weight, bias, block_m=64, block_n=128, block_k=32):
    """From (rows, width) to (rows, 3 * width): the queries, then the keys, then the values."""
    return linear(x, weight, bias, None, (block_m, block_n, block_k))


# --- attention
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


# --- proj
def proj(x, weight, bias, residual, block_m=64, block_n=128, block_k=32):
    """x and residual are (rows, width)."""
    return linear(x, weight, bias, residual.contiguous(), (block_m, block_n, block_k))


# --- mlp
def mlp(x, fc_weight, fc_bias, out_weight, out_bias, residual, block_m=64, block_n=128, block_k=32):
    """x and residual are (rows, width)."""
    tile = block_m, block_n, block_k
    hidden = linear(x, fc_weight, fc_bias, None, tile, gelu=True)
    return linear(hidden, out_weight, out_bias, residual.contiguous(), tile)


# --- layernorm+qkv
def layernorm_qkv(x, norm_weight, norm_bias, eps, weight, bias, block_m=64, block_n=128, block_k=32):
    """Only this function is called: fuse at will. The GEMM could normalise each tile of x as it loads it."""
    return qkv(layernorm(x, norm_weight, norm_bias, eps), weight, bias, block_m, block_n, block_k)


# --- attention+proj
def attention_proj(q, k, v, causal, scale, weight, bias, residual, block_m=64, block_n=32):
    """Only this function is called: fuse at will. The result is (batch * seq, width), as the residual is."""
    heads = attention(q, k, v, causal, scale, block_m, block_n)
    return proj(heads.view(residual.shape), weight, bias, residual)


# --- proj+layernorm
def proj_layernorm(x, weight, bias, residual, norm_weight, norm_bias, eps, block_m=64, block_n=128, block_k=32):
    """Only this function is called: fuse at will. It returns the normalised rows, and the new residual."""
    residual = proj(x, weight, bias, residual, block_m, block_n, block_k)
    return layernorm(residual, norm_weight, norm_bias, eps), residual


# --- layernorm+mlp
def layernorm_mlp(
    x, norm_weight, norm_bias, eps, fc_weight, fc_bias, out_weight, out_bias, block_m=64, block_n=128, block_k=32
):
    """Only this function is called: fuse at will. x is the residual too."""
    normalised = layernorm(x, norm_weight, norm_bias, eps)
    return mlp(normalised, fc_weight, fc_bias, out_weight, out_bias, x, block_m, block_n, block_k)


# --- block
def block(x, weights, heads, eps, causal, scale):
    """x is (batch, seq, width), and weights is a GPT2Block's state dict. Only this function is called: fuse at will."""

    def of(layer):
        return weights[f"{layer}.weight"], weights[f"{layer}.bias"]

    rows = x.flatten(0, 1)
    q, k, v = qkv(layernorm(rows, *of("ln_1"), eps), *of("attn.c_attn")).view(*x.shape[:2], 3, heads, -1).unbind(2)
    rows = proj(attention(q, k, v, causal, scale).reshape(rows.shape), *of("attn.c_proj"), rows)
    return mlp(layernorm(rows, *of("ln_2"), eps), *of("mlp.c_fc"), *of("mlp.c_proj"), rows).view(x.shape)


# --- solve
def solve(x, output, weights, seq_len):
    """The entry for LeetGPU. x and output are (seq_len, 768), and weights has each layer's weight and then its bias."""
    width, inner = 768, 3072
    layers = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    shapes = (width,), (width, 3 * width), (width, width), (width,), (width, inner), (inner, width)
    state = {}
    for layer, shape in zip(layers, shapes, strict=True):
        size = shape[0] * shape[1] if len(shape) == 2 else width
        weight, bias, weights = weights.tensor_split([size, size + shape[-1]])
        state |= {f"{layer}.weight": weight.view(shape), f"{layer}.bias": bias}
    output.copy_(block(x[None], state, heads=12, eps=1e-5, causal=False, scale=64**-0.5)[0])
