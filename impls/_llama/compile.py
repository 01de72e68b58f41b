"""A Llama block under `torch.compile`, with one GEMM for q, k and v, and one for gate and up."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2block.core.impl import Impl
from gpt2block.core.precision import torch_dtype
from gpt2block.core.spec import Spec, Weights
from gpt2block.impls._llama import eager
from gpt2block.impls._llama.composed import merged_qkv
from gpt2block.impls._pytorch import check
from gpt2block.impls.compile import GraphKey, Spelling, fuse


def operands(step: str, weights: Weights, spec: Spec) -> tuple[Any, ...]:
    def converted(*tensors: Tensor | None) -> list[Tensor | None]:
        return [None if tensor is None else tensor.to(torch_dtype(spec.matmul)) for tensor in tensors]

    own = weights[step]
    if step == "qkv":
        return *converted(*merged_qkv(own)), *own[-3:]
    if step == "mlp":
        return (*converted(torch.cat(own[:2]), own[2]),)
    return (*converted(*own),) if step == "proj" else own


def step(stage: str, x: Tensor, w: tuple[Any, ...], positions: Tensor, key: GraphKey) -> Tensor:
    hparams = key.hparams
    if stage == "layernorm":
        return eager.rms_norm(x, w[0], hparams.eps)
    if stage == "proj":
        return F.linear(x, *w)
    if stage == "mlp":
        gate, up = F.linear(x, w[0]).chunk(2, 1)
        return F.linear(F.silu(gate) * up, w[1])
    weight, bias, q_norm, k_norm, inv_freq = w
    q, k, v = F.linear(x, weight, bias).split([hparams.attention_width, hparams.kv_width, hparams.kv_width], 1)
    rotation = inv_freq, positions, hparams.eps, hparams.rope_scale
    return torch.cat([eager.rope(q, q_norm, *rotation), eager.rope(k, k_norm, *rotation), v], 1)


IMPL = Impl(name="compile", check=check, fuse=functools.partial(fuse, Spelling(operands, step)), families=("llama",))
