# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
import torch


def attention(q, k, v, causal, scale):
    """q, k and v are strided (batch, seq, heads, head_dim) views, and the result has that shape."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    scores = q @ k.transpose(2, 3) * scale
    if causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)
