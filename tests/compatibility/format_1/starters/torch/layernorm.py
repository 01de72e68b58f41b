# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
import torch


def layernorm(x, weight, bias, eps):
    """x is (rows, width)."""
    wide = x.to(torch.float32)  # 16 bits cannot hold the square of an outlier
    centred = wide - wide.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)  # the biased one
    return (centred * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype)
