"""A family that shares only the six steps with GPT-2: Llama's block without its rotary embedding.

It has RMSNorm, grouped heads that do not add up to the width, a gated MLP, no biases, and `(out, in)` weights.
"""

import copy
from dataclasses import dataclass
from typing import ClassVar

import torch
from transformers.models.llama import modeling_llama as hf

from gpt2block.core.family import BLOCK, Family, HFClasses, Hyperparameters, Signature

ROWS, QUERIES, KEYS = "rows width", "batch seq heads head_dim", "batch keys kv_heads head_dim"
QKV = {"q_weight": "attention_width width", "k_weight": "kv_width width", "v_weight": "kv_width width"}
MLP = {"gate": "inner width", "up": "inner width", "down": "width inner"}
SIGNATURES = {
    "layernorm": Signature("rms_norm", {"x": ROWS, "weight": "width"}, ROWS, {"eps": float}),
    "qkv": Signature("split_qkv", {"x": ROWS, **QKV}, "rows qkv_width"),
    "attention": Signature("grouped", {"q": QUERIES, "k": KEYS, "v": KEYS}, QUERIES, {"causal": bool, "scale": float}),
    "proj": Signature("out", {"x": "rows attention_width", "weight": "width attention_width", "residual": ROWS}, ROWS),
    "mlp": Signature("swiglu", {"x": ROWS, **MLP, "residual": ROWS}, ROWS),
    BLOCK: Signature("gated_block", {"x": "batch seq width", "weights": "the state dict"}, "batch seq width"),
}
PARAMETERS = {
    "ln_1": ("input_layernorm.weight",),
    "qkv": tuple(f"self_attn.{name}_proj.weight" for name in "qkv"),
    "attention": (),
    "proj": ("self_attn.o_proj.weight",),
    "ln_2": ("post_attention_layernorm.weight",),
    "mlp": tuple(f"mlp.{name}_proj.weight" for name in MLP),
}


@dataclass(frozen=True)
class GatedArchitecture:
    family: ClassVar[str] = "gated"
    hidden_size: int = 48
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 16
    intermediate_size: int = 80
    rms_norm_eps: float = 1e-6

    @property
    def hparams(self):
        return hparams_of(self)


def hparams_of(config):
    return Hyperparameters(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        inner=config.intermediate_size,
        eps=config.rms_norm_eps,
        scale=config.head_dim**-0.5,
    )


def randomise(block, generator, output_gain):
    for name, parameter in block.named_parameters():
        gain = output_gain if "o_proj" in name or "down_proj" in name else 1.5
        mean, deviation = (1, 0.2) if parameter.dim() == 1 else (0, gain * parameter.shape[1] ** -0.5)
        parameter.normal_(mean, deviation, generator=generator)


def reference(block):
    attn, hparams = block.self_attn, hparams_of(block.self_attn.config)
    sizes = hparams.attention_width, hparams.kv_width, hparams.kv_width
    alone = copy.deepcopy(attn)
    del alone.q_proj, alone.k_proj, alone.v_proj
    alone.q_proj, alone.k_proj, alone.v_proj = (lambda qkv, i=i: qkv.split(sizes, -1)[i] for i in range(3))
    alone.o_proj = torch.nn.Identity()

    def unrotated(x, cache):
        ones = x.new_ones(1, x.shape[1], hparams.head_dim)
        return {"position_embeddings": (ones, 0 * ones), "attention_mask": None, "past_key_values": cache}

    return {
        "ln_1": lambda x, cache: block.input_layernorm(x),
        "qkv": lambda x, cache: torch.cat([attn.q_proj(x), attn.k_proj(x), attn.v_proj(x)], -1),
        "attention": lambda qkv, cache: alone(qkv, **unrotated(qkv, cache))[0],
        "proj": lambda x, cache: attn.o_proj(x),
        "ln_2": lambda x, cache: block.post_attention_layernorm(x),
        "mlp": lambda x, cache: block.mlp(x),
        BLOCK: lambda x, cache: block(x, **unrotated(x, cache)),
    }


FAMILY = Family(
    name="gated",
    architecture=GatedArchitecture,
    signatures=SIGNATURES,
    parameters=PARAMETERS,
    attention="self_attn",
    blocks="layers",
    hf_classes=lambda: HFClasses(hf.LlamaConfig, hf.LlamaModel, hf.LlamaDecoderLayer, {}, hf.eager_attention_forward),
    read_hparams=lambda block: hparams_of(block.self_attn.config),
    randomise=randomise,
    reference=reference,
)
