# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
import torch


def proj(x, weight, bias, residual):
    """x and residual are (rows, width)."""
    return residual + torch.addmm(bias, x, weight)
