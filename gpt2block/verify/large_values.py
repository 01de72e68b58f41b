"""A trial with attention scores and activations beyond real GPT-2's, which rounding does not upset.

Among large random scores some nearly tie, and then a softmax magnifies any rounding. So here the first real token
is an attention sink: every query scores it far above all other keys, whether its scores are all high or all low.
"""

import torch
from torch import Tensor

from gpt2block.core.family import BlockCall, HFBlock, Hyperparameters
from gpt2block.families import family_of
from gpt2block.models.blocks import duplicate
from gpt2block.verify import tolerance
from gpt2block.verify.kv_cases import hparams_of, recorded_cache
from gpt2block.verify.trials import Sampler, Trial

LOWEST, HIGHEST = 104, 124  # a query's scores, or their negatives. GPT-2's reach 103, and exp overflows fp32 at 89
FC_GAIN = 64  # about the deviation of the activation function's inputs
TOKENS = 3  # different ones: the sink, and two that alternate
DISTINCT = 0.1  # singular values below this share of the largest are rounding, as in a block of width 2


def large_values(probe: Trial, sampler: Sampler) -> Trial:
    """At the shape of `probe`, and with its padding."""
    case, dtype = probe.case, probe.x.dtype
    batch, seq, _ = probe.x.shape
    context = probe.cached.past[0] if probe.cached else 0
    tokens = sampler.hidden(1, TOKENS)[0]
    source = duplicate(probe.source).double()
    family = family_of(source)
    family.linearise(source)
    set_scores(source, tokens.double()[None])
    source.get_parameter(family.parameters["mlp"][0]).mul_(FC_GAIN)
    source = source.to(dtype)
    kinds = 1 + (torch.arange(batch)[:, None] + torch.arange(context + seq)) % 2
    kinds[torch.arange(batch), list(probe.starts) or 0] = 0
    hidden = tokens[kinds]
    x = hidden[:, context:].contiguous()
    name = f"probe with large scores and {family.activation} inputs"
    return Trial(name, source, x, tolerance.ACTIVATIONS, case, recorded_cache(source, hidden, context), probe.starts)


def set_scores(source: HFBlock, tokens: Tensor) -> None:
    """Changes the qkv matrices as little as gives `tokens` the wanted queries and keys.

    A linear layer's gradient is the outer product of its input and its output's gradient, in any layout of its weights.
    """
    family = family_of(source)
    steps = family.reference(source)
    normalised = steps["ln_1"](tokens, BlockCall())
    wanted = queries_and_keys(hparams_of(source)).to(tokens)
    present = steps["qkv"](normalised, BlockCall())[0]
    change = torch.zeros_like(present)
    change[:, : wanted.shape[1]] = wanted - present[:, : wanted.shape[1]]
    dual = torch.linalg.pinv(normalised.cpu(), rtol=DISTINCT).mT.to(tokens)  # on a GPU it would load cuSOLVER
    parameters = source.named_parameters()
    matrices = [weight for key, weight in parameters if key in family.parameters["qkv"] and weight.dim() == 2]
    for matrix in matrices:
        matrix.requires_grad_(True)
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        updates = torch.autograd.grad((steps["qkv"](dual, BlockCall()) * change).sum(), matrices)
    for matrix, update in zip(matrices, updates, strict=True):
        matrix.requires_grad_(False).add_(update)


def queries_and_keys(hparams: Hyperparameters) -> Tensor:
    """Side by side, for each token. Half of a head's features offset all its scores, and half give the sink's lead."""
    half = hparams.head_dim // 2
    offset, lead = torch.zeros(2, hparams.head_dim)
    offset[:half] = ((HIGHEST + LOWEST) / 2 / hparams.scale / max(half, 1)) ** 0.5
    lead[half:] = ((HIGHEST - LOWEST) / 2 / hparams.scale / (hparams.head_dim - half)) ** 0.5
    token = torch.arange(TOKENS)[:, None, None]
    high_or_low = (-1) ** (token + torch.arange(hparams.heads)[:, None])
    queries = high_or_low * offset + lead
    keys = (offset + torch.where(token == 0, lead, -lead)).expand(-1, hparams.kv_heads, -1)
    return torch.cat([queries, keys], 1).flatten(1)
