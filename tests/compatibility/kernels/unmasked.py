"""Wrong: it drops the causal mask."""

from gpt2block.impls import eager


def attention(q, k, v, causal, scale):
    return eager.attention(q, k, v, False, scale)
