"""A user's file with the stage functions of gated_family.py. `swap=1` makes the MLP wrong."""

import torch
import torch.nn.functional as F

from gpt2block.impls import eager


def rms_norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def split_qkv(x, q_weight, k_weight, v_weight):
    return F.linear(x, torch.cat([q_weight, k_weight, v_weight]))


def grouped(q, k, v, causal, scale, *, start=None, length=None):
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    return eager.attention(q, k, v, causal, scale, start=start, length=length)


def out(x, weight, residual):
    return residual + F.linear(x, weight)


def swiglu(x, gate, up, down, residual, swap=0):
    gate, up = (up, gate) if swap else (gate, up)
    return residual + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
