"""Blocks and the prefill case, as task=build is given them."""

from dataclasses import replace

from gpt2block.core.precision import find_precision
from gpt2block.core.spec import Spec
from gpt2block.families import find_family
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.models.checkpoints.locate import random_model
from gpt2block.results.job import Case


def gpt2(arch, dtype="bf16"):
    hparams = vars(GPT2Architecture().hparams)
    precision = find_precision(*dtype.split("-"))  # as in bf16-fp8
    return Spec(**hparams, family=find_family("gpt2"), precision=precision, causal=True, arch=arch)


def qwen(arch, dtype="bf16", head_dim=128):
    """With Qwen2.5's seven query heads to a KV head, and Qwen3's norms."""
    hparams = vars(random_model(1792, 14, "qwen3", kv_heads=2, head_dim=head_dim).hparams)
    return replace(gpt2(arch, dtype), **hparams, family=find_family("llama"))


def prefill(spec):
    return Case(batch=1, seq=1024, causal=True, dtype=spec.dtype, matmul=spec.matmul)
