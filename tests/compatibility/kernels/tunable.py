"""Right with its default gain. Any other shows in the output."""

import torch


def pack_proj(weight, bias):
    return torch.cat([weight, bias[None]])


def proj(x, weight, bias, residual, packed, matmul=None, gain=1):
    assert matmul == "fp32"
    return residual + gain * torch.addmm(packed[-1], x, packed[:-1])
