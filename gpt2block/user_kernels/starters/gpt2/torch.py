# --- *
# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
import torch


# --- layernorm
def layernorm(x, weight, bias, eps):
    """x is (rows, width)."""
    wide = x.to(torch.float32)  # 16 bits cannot hold the square of an outlier
    centred = wide - wide.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)  # the biased one
    return (centred * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype)


# --- qkv
def qkv(x, weight, bias):
    """From (rows, width) to (rows, 3 * width): the queries, then the keys, then the values."""
    return torch.addmm(bias, x, weight)


# --- attention
def attention(q, k, v, causal, scale):
    """q, k and v are strided (batch, seq, heads, head_dim) views, and the result has that shape."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    scores = q @ k.transpose(2, 3) * scale
    if causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


# --- proj
def proj(x, weight, bias, residual):
    """x and residual are (rows, width)."""
    return residual + torch.addmm(bias, x, weight)


# --- mlp
def mlp(x, fc_weight, fc_bias, out_weight, out_bias, residual):
    """x and residual are (rows, width)."""
    hidden = torch.nn.functional.gelu(torch.addmm(fc_bias, x, fc_weight), approximate="tanh")  # not the erf GELU
    return residual + torch.addmm(out_bias, hidden, out_weight)


# --- layernorm+qkv
def layernorm_qkv(x, norm_weight, norm_bias, eps, weight, bias):
    """Only this function is called: fuse at will. The normalised rows need never reach memory."""
    return qkv(layernorm(x, norm_weight, norm_bias, eps), weight, bias)


# --- attention+proj
def attention_proj(q, k, v, causal, scale, weight, bias, residual):
    """Only this function is called: fuse at will. The result is (batch * seq, width), as the residual is."""
    return proj(attention(q, k, v, causal, scale).reshape(residual.shape), weight, bias, residual)


# --- proj+layernorm
def proj_layernorm(x, weight, bias, residual, norm_weight, norm_bias, eps):
    """Only this function is called: fuse at will. It returns the normalised rows, and the new residual."""
    residual = proj(x, weight, bias, residual)
    return layernorm(residual, norm_weight, norm_bias, eps), residual


# --- layernorm+mlp
def layernorm_mlp(x, norm_weight, norm_bias, eps, fc_weight, fc_bias, out_weight, out_bias):
    """Only this function is called: fuse at will. x is the residual too."""
    return mlp(layernorm(x, norm_weight, norm_bias, eps), fc_weight, fc_bias, out_weight, out_bias, x)


# --- block
def block(x, weights, heads, eps, causal, scale):
    """x is (batch, seq, width), and weights is a GPT2Block's state dict. Only this function is called: fuse at will."""

    def of(layer):
        return weights[f"{layer}.weight"], weights[f"{layer}.bias"]

    rows = x.flatten(0, 1)
    q, k, v = qkv(layernorm(rows, *of("ln_1"), eps), *of("attn.c_attn")).view(*x.shape[:2], 3, heads, -1).unbind(2)
    rows = proj(attention(q, k, v, causal, scale).reshape(rows.shape), *of("attn.c_proj"), rows)
    return mlp(layernorm(rows, *of("ln_2"), eps), *of("mlp.c_fc"), *of("mlp.c_proj"), rows).view(x.shape)
