# --- *
# Weights are (out, in), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
# A bias or a head's norm that the block does not have is None.
import torch


# --- layernorm qkv
def rms_norm(x, norm_weight, eps):
    """Over the last dimension. No mean is subtracted."""
    wide = x.to(torch.float32)  # 16 bits cannot hold the square of an outlier
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * norm_weight).to(x.dtype)


# --- qkv
def qkv_rope(
    x, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias, q_norm, k_norm, inv_freq, positions, eps, rope_scale
):
    """From (rows, width) to rows of the queries, then the keys, then the values. positions is int32 (rows,)."""
    angles = positions[:, None, None] * inv_freq
    cos, sin = rope_scale * angles.cos(), rope_scale * angles.sin()

    def rotated(weight, bias, norm):
        heads = torch.nn.functional.linear(x, weight, bias).unflatten(1, (-1, 2 * len(inv_freq))).float()
        first, second = (heads if norm is None else rms_norm(heads, norm, eps)).chunk(2, -1)  # not neighbours
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1).to(x.dtype)

    values = torch.nn.functional.linear(x, v_weight, v_bias)
    return torch.cat([rotated(q_weight, q_bias, q_norm), rotated(k_weight, k_bias, k_norm), values], 1)


# --- attention
def grouped_attention(q, k, v, causal, scale):
    """q and the result are (batch, seq, heads, head_dim). k and v have kv_heads, and all three are strided views."""
    group = q.shape[2] // k.shape[2]  # query head h reads KV head h // group
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * scale
    if causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)


# --- proj
def o_proj(x, o_weight, o_bias, residual):
    """x is (rows, heads * head_dim), and residual is (rows, width)."""
    return residual + torch.nn.functional.linear(x, o_weight, o_bias)


# --- mlp
def gated_mlp(x, gate_weight, up_weight, down_weight, residual):
    """x and residual are (rows, width)."""
    hidden = torch.nn.functional.silu(x @ gate_weight.T) * (x @ up_weight.T)
    return residual + hidden @ down_weight.T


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
):
    """Only this function is called: fuse at will. The normalised rows need never reach memory."""
    weights = q_weight, k_weight, v_weight, q_bias, k_bias, v_bias, q_norm, k_norm, inv_freq
    return qkv_rope(rms_norm(x, norm_weight, eps), *weights, positions, eps, rope_scale)


# --- attention+proj
def grouped_attention_o_proj(q, k, v, causal, scale, o_weight, o_bias, residual):
    """Only this function is called: fuse at will. The result is (batch * seq, width), as the residual is."""
    return o_proj(grouped_attention(q, k, v, causal, scale).reshape(len(residual), -1), o_weight, o_bias, residual)


# --- proj+layernorm
def o_proj_rms_norm(x, o_weight, o_bias, residual, norm_weight, eps):
    """Only this function is called: fuse at will. It returns the normalised rows, and the new residual."""
    residual = o_proj(x, o_weight, o_bias, residual)
    return rms_norm(residual, norm_weight, eps), residual


# --- layernorm+mlp
def rms_norm_gated_mlp(x, norm_weight, eps, gate_weight, up_weight, down_weight):
    """Only this function is called: fuse at will. x is the residual too."""
    return gated_mlp(rms_norm(x, norm_weight, eps), gate_weight, up_weight, down_weight, x)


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
