# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
import torch


def qkv(x, weight, bias):
    """From (rows, width) to (rows, 3 * width): the queries, then the keys, then the values."""
    return torch.addmm(bias, x, weight)
