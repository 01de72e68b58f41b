"""Kernels that only round differently pass on every block of the real GPT-2."""

import pytest
import torch

from gpt2block.contract import torch_dtype
from gpt2block.job import Case, Refusal
from gpt2block.models import locate
from gpt2block.models.checkpoint import Checkpoint
from gpt2block.models.hub import PRETRAINED
from gpt2block.models.load import load, read_block
from gpt2block.starters import starter
from gpt2block.verdict import rule
from gpt2block.verdict.bench import Bench, inspect
from gpt2block.verdict.trials import Trial

SEQ, CPU = 9, torch.device("cpu")
ROUNDS_ELSEWHERE = """
def product(x, weight):
    return sum(a.float() @ b.float() for a, b in zip(x.chunk(3, 1), weight.chunk(3)))

def layernorm(x, weight, bias, eps):
    mean, square = x.float().mean(-1, keepdim=True), x.float().square().mean(-1, keepdim=True)
    return ((x - mean) * (square - mean * mean + eps).rsqrt()).to(x.dtype) * weight + bias

def qkv(x, weight, bias):
    return product(x, weight).to(x.dtype) + bias

def attention(q, k, v, causal, scale):
    scores = torch.einsum("bqhd,bkhd->bhqk", (q * (scale * 1.442695041)).float(), k.float())
    scores += torch.full_like(scores, -torch.inf).triu(1)
    shares = (scores - scores.amax(-1, keepdim=True)).exp2()
    return (shares.to(v.dtype).float() @ v.float().transpose(1, 2) / shares.sum(-1, True)).to(v.dtype).transpose(1, 2)

def proj(x, weight, bias, residual):
    return (product(x, weight) + bias + residual).to(x.dtype)

def mlp(x, fc_weight, fc_bias, out_weight, out_bias, residual):
    h = product(x, fc_weight) + fc_bias
    return proj((h * torch.sigmoid(1.595769122 * (h + 0.044715 * h**3))).to(x.dtype), out_weight, out_bias, residual)
"""


@pytest.fixture(scope="module")
def gpt2():
    """Each block, with the hidden state of the bundled text before it."""
    try:
        model = locate.named(PRETRAINED, 0)
    except Refusal:
        pytest.skip("GPT-2 is not cached and cannot be downloaded")
    checkpoint, (_, x, origin) = Checkpoint(model.name, model.folder), load(model, 1, SEQ, torch.Generator())
    assert origin == "text"
    layers = []
    for layer in range(12):
        layers.append((block := read_block(checkpoint, model, layer, CPU), x))
        x = block(x)
    return layers


@torch.no_grad()
@pytest.mark.parametrize("layer", range(12))
def test_other_roundings_pass_and_the_first_token_hides_nothing(layer, gpt2, enter):
    case, (source, x) = Case(1, SEQ, True, "bf16", "bf16"), gpt2[layer]
    dtype = torch_dtype(case.dtype)
    trial = Trial("input", source.to(dtype), x.to(dtype), rule.ACTIVATIONS, case)
    glue = starter("block", "torch").partition("def block")
    for name, text in {"plain.py": "".join(glue), "other.py": ROUNDS_ELSEWHERE + "".join(glue[1:])}.items():
        bench = Bench(enter("block", text, name), trial.source, case, lambda *_: None)
        finding = bench.whole(trial)
        assert finding.fault is None
    skipped = bench.last_output.clone()
    skipped[-1] = 0
    assert f"token {SEQ - 1}" in inspect((skipped, skipped), trial, finding.steps).fault
