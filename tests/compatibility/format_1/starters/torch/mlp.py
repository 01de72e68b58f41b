# Weights are (in, out), and no argument may be modified. A keyword with a default is a tunable: params.STAGE.NAME=...
import torch


def mlp(x, fc_weight, fc_bias, out_weight, out_bias, residual):
    """x and residual are (rows, width)."""
    hidden = torch.nn.functional.gelu(torch.addmm(fc_bias, x, fc_weight), approximate="tanh")  # not the erf GELU
    return residual + torch.addmm(out_bias, hidden, out_weight)
