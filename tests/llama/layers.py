"""Seeded Llama and Qwen layers, and what Hugging Face's own code makes of them in float64."""

import copy
import functools
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import gpt2block
from gpt2block.core.precision import torch_dtype
from tests.impls.cases import FP8, TCGEN05, Case, cases
from tests.impls.masked import counts, same_bits
from tests.impls.reference import assert_right, normal

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}  # which scales cos and sin too
ROPES = {"llama": LLAMA3, "qwen2": YARN, "qwen3": {"rope_type": "default"}}


class Shape(NamedTuple):
    model_type: str
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int

    def __str__(self):
        return "{}-{}-{}on{}x{}-{}".format(*self)


TINY = Shape("llama", 96, 6, 2, 16, 80), Shape("qwen2", 64, 4, 4, 16, 48), Shape("qwen3", 48, 2, 1, 32, 112)
SMOL, ONE_B = Shape("llama", 576, 9, 3, 64, 1536), Shape("llama", 2048, 32, 8, 64, 8192)
QWEN2, QWEN3 = Shape("qwen2", 1792, 14, 2, 128, 2368), Shape("qwen3", 1024, 16, 8, 128, 3072)
WIDE_MLP = Shape("llama", 1792, 14, 2, 128, 9536)  # which gives a CTA of the streaming GEMM more than one tile
ON_CPU = [
    *cases("cpu", "eager", "fp32", "bf16"),
    *cases("cpu", "hf", "fp32"),
    *cases("cpu", "triton", "fp32", "fp16", "fp16-fp8"),
]
PORTABLE = [
    *cases("cuda", "cuda_mma", "bf16", "fp32-fp16"),
    *cases("cuda", "cuda_fp32", "fp32"),
    *cases("cuda", "triton", "bf16", "fp32"),
    *cases("cuda", "libs", "bf16", "fp32"),
]
NATIVE = [*cases("cuda", "fused", "bf16", "fp16"), *cases("cuda", "cuda", "bf16")]
ON_BLACKWELL = [case for case in TCGEN05 if str(case) in ("fused_late-bf16-gpu", "cuda_late-bf16-fp8-gpu")]
QUANTISED = [case for case in FP8 if case.on_gpu and case.impl != "fused"]
FUSED: Case = NATIVE[0]


def new_model(shape, layers=1, dtype="fp32", device="cpu", **options):
    """Non-zero biases, varied norm weights and peaked attention: Hugging Face's own initialisation hides faults."""
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"
    settings = {"rope_parameters": {"rope_theta": 10_000.0, **ROPES[shape.model_type]}, "max_position_embeddings": 8192}
    settings |= {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **options}
    config = AutoConfig.for_model(
        shape.model_type, num_hidden_layers=layers, **dict(zip(names, shape[1:], strict=True)), **settings
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    for index, (name, parameter) in enumerate(model.named_parameters()):
        noise = normal(*parameter.shape, like=parameter, seed=1000 + index)
        if parameter.dim() == 2:
            noise *= 1 if "embed" in name else parameter.shape[1] ** -0.5 * (1.5 if "self_attn" in name else 1)
        else:
            noise = 0.5 * noise if name.endswith("bias") else 1 + 0.2 * noise
        parameter.data = noise.to(torch_dtype(dtype))
    return model.eval().requires_grad_(False)


@functools.lru_cache(2)
def models(shape, dtype, device):
    """In that type and in float64. They are shared between tests, so never modified."""
    model = new_model(shape, dtype=dtype, device=device).model
    return model, copy.deepcopy(model).double()


@functools.lru_cache(4)
def block_of(case, shape, impl=None, causal=True):
    source = models(shape, case.dtype, case.device)[0].layers[0]
    return gpt2block.from_hf(source, impl or case.impl, matmul=case.matmul, causal=causal)


def by_hugging_face(model, x, k, v, past, start, positions, causal):
    """Row by row, each with its valid keys cut out. It gives the outputs, and the new keys and values."""
    results, seq = [], x.shape[1]
    for row, (first, filled) in enumerate(zip(start, past, strict=True)):
        cache, earlier, tokens = DynamicCache(), slice(min(first, filled), filled), x[row, None]
        if filled > first:
            cache.update(k[row, None, :, earlier], v[row, None, :, earlier], 0)
        keys = torch.arange(earlier.start, filled + seq, device=x.device)
        visible = (keys >= first) & ((keys <= keys[-seq:, None]) | (not causal))
        angles = model.rotary_emb(tokens, keys[None, -seq:] if positions is None else positions[row, None])
        out = model.layers[0](tokens, visible[None, None], None, cache, False, angles)
        results.append((out, cache.layers[0].keys[:, :, -seq:], cache.layers[0].values[:, :, -seq:]))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def check_block(case, shape, seq, past, capacity=0, start=None, positions=None, causal=True, block=None):
    """`past` has an entry for each row. Without a capacity there is no cache. Padded queries are not compared."""
    x, firsts = case.normal(len(past), seq, shape.width), start or [0] * len(past)
    kv = [case.normal(len(past), shape.kv_heads, capacity, shape.head_dim, seed=seed) for seed in (1, 2)]
    for tensor in kv:
        for row, filled in enumerate(past):
            tensor[row, :, filled:] = tensor[row, :, : firsts[row]] = torch.nan
    valid = counts(case, past)[:, None] + torch.arange(seq, device=x.device) >= counts(case, firsts)[:, None]

    def new_tokens(tensor):
        return torch.stack([tensor[row, :, filled : filled + seq] for row, filled in enumerate(past)]).transpose(1, 2)

    def call(block):
        copies = tuple(tensor.clone() for tensor in kv)
        cached = {"kv": copies, "past": counts(case, past)} if capacity else {}
        return block(x, **cached, start=counts(case, start), positions=positions), *copies

    exact = models(shape, case.dtype, case.device)[1]
    want = by_hugging_face(exact, x.double(), *(tensor.double() for tensor in kv), past, firsts, positions, causal)
    got, peer = call(block or block_of(case, shape, causal=causal)), call(block_of(case, shape, "eager", causal))
    compare(got[0][valid], want[0][valid], peer[0][valid], case)
    for tensor, wanted, of_peer, old in zip(got[1:], want[1:], peer[1:], kv, strict=True) if capacity else ():
        compare(
            *(each[valid].flatten(1) for each in (new_tokens(tensor), wanted.transpose(1, 2), new_tokens(of_peer))),
            case,
        )
        for row, filled in enumerate(past):
            old[row, :, filled : filled + seq] = tensor[row, :, filled : filled + seq]
        assert same_bits(tensor, old)


def compare(got, want, peer, case):
    assert_right(got, lambda matmul=None: want if matmul is None else peer, (), case.matmul)
