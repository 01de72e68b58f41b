"""GPT-2: LayerNorm, multi-head attention and a tanh GELU MLP, with biases and `(in, out)` weights."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import msgspec

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import (
    BLOCK,
    Family,
    HFBlock,
    HFClasses,
    HFStep,
    Hyperparameters,
    ModelLayout,
    Signature,
    Sizes,
    fusion,
)

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")  # one formula
QKV_GAIN = 1.5  # gives random scores a standard deviation above 2, so that attention is peaked and a wrong scale shows
ROWS, Q, KV = "rows width", "batch seq heads head_dim", "batch keys heads head_dim"

SIGNATURES = {
    "layernorm": Signature("layernorm", {"x": ROWS, "weight": "width", "bias": "width"}, ROWS, {"eps": float}),
    "qkv": Signature("qkv", {"x": ROWS, "weight": "width 3*width", "bias": "3*width"}, "rows 3*width"),
    "attention": Signature("attention", {"q": Q, "k": KV, "v": KV}, Q, {"causal": bool, "scale": float}),
    "proj": Signature("proj", {"x": ROWS, "weight": "width width", "bias": "width", "residual": ROWS}, ROWS),
    "mlp": Signature(
        "mlp",
        {
            "x": ROWS,
            "fc_weight": "width inner",
            "fc_bias": "inner",
            "out_weight": "inner width",
            "out_bias": "width",
            "residual": ROWS,
        },
        ROWS,
    ),
    BLOCK: Signature(
        "block",
        {"x": "batch seq width", "weights": "the block's state dict"},
        "batch seq width",
        {"heads": int, "eps": float, "causal": bool, "scale": float},
    ),
}
SIGNATURES |= {
    "layernorm+qkv": fusion("layernorm_qkv", SIGNATURES["layernorm"], SIGNATURES["qkv"], prefixes=("norm_", "")),
    "attention+proj": fusion("attention_proj", SIGNATURES["attention"], SIGNATURES["proj"]),
    "proj+layernorm": fusion("proj_layernorm", SIGNATURES["proj"], SIGNATURES["layernorm"], prefixes=("", "norm_")),
    "layernorm+mlp": fusion("layernorm_mlp", SIGNATURES["layernorm"], SIGNATURES["mlp"], prefixes=("norm_", "")),
}
PARAMETERS = {
    "ln_1": ("ln_1.weight", "ln_1.bias"),
    "qkv": ("attn.c_attn.weight", "attn.c_attn.bias"),
    "attention": (),
    "proj": ("attn.c_proj.weight", "attn.c_proj.bias"),
    "ln_2": ("ln_2.weight", "ln_2.bias"),
    "mlp": ("mlp.c_fc.weight", "mlp.c_fc.bias", "mlp.c_proj.weight", "mlp.c_proj.bias"),
}


@dataclass(frozen=True)
class GPT2Architecture:
    family: ClassVar[str] = "gpt2"
    model_type: ClassVar[str] = "gpt2"
    n_embd: int = 768
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @property
    def hparams(self) -> Hyperparameters:
        """Those of block 0."""
        head_dim = self.n_embd // self.n_head
        return Hyperparameters(
            width=self.n_embd,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_dim=head_dim,
            inner=self.n_inner or 4 * self.n_embd,
            eps=self.layer_norm_epsilon,
            scale=head_dim**-0.5 if self.scale_attn_weights else 1.0,
        )


def sized(model_type: str, sizes: Sizes) -> GPT2Architecture:
    width, heads, kv_heads, head_dim, inner = sizes
    if width % heads:
        raise UsageError(f"heads={heads} does not divide width={width}. Choose a divisor, or leave heads out.")
    for key, given, own in (("kv_heads", kv_heads, heads), ("head_dim", head_dim, width // heads)):
        if given not in (None, own):
            raise UsageError(f"{key}={given} does not fit a GPT-2 block, where it is {own} here. Add family=llama.")
    return GPT2Architecture(width, heads, inner)


def hf_classes(model_type: str) -> HFClasses:
    from torch.nn import LayerNorm
    from transformers.models.gpt2 import modeling_gpt2 as hf

    layers = {"ln_1": LayerNorm, "attn": hf.GPT2Attention, "ln_2": LayerNorm, "mlp": hf.GPT2MLP}
    layers |= dict.fromkeys(("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"), hf.Conv1D)
    return HFClasses(
        hf.GPT2Config, hf.GPT2Model, hf.GPT2LMHeadModel, hf.GPT2Block, LayerNorm, layers, hf.eager_attention_forward
    )


def read_hparams(block: HFBlock) -> Hyperparameters:
    attn = block.attn
    if (activation := attn.config.activation_function) not in TANH_GELUS:
        raise Unsupported(f"activation_function={activation} is not supported: the mlp stage is GPT-2's tanh GELU.")
    if (eps := block.ln_1.eps) != block.ln_2.eps:
        raise Unsupported(f"The two LayerNorms must share one eps, and have {eps} and {block.ln_2.eps}.")
    width, inner = block.mlp.c_fc.weight.shape
    hparams = GPT2Architecture(width, attn.num_heads, inner, activation, eps, attn.scale_attn_weights).hparams
    divisor = attn.layer_idx + 1 if attn.scale_attn_by_inverse_layer_idx else 1
    return replace(hparams, scale=hparams.scale / divisor)


def randomise(block: HFBlock, generator: Any, output_gain: float) -> None:
    """With the non-zero biases and varied LayerNorm weights that Hugging Face's own initialisation lacks."""
    for norm in (block.ln_1, block.ln_2):
        norm.weight.normal_(1, 0.2, generator=generator)
        norm.bias.normal_(0, 0.5, generator=generator)
    attn, mlp = block.attn, block.mlp
    for layer, gain in ((attn.c_attn, QKV_GAIN), (attn.c_proj, output_gain), (mlp.c_fc, 1), (mlp.c_proj, output_gain)):
        layer.weight.normal_(0, gain * len(layer.weight) ** -0.5, generator=generator)
        layer.bias.normal_(0, gain * 0.5, generator=generator)


def stock(block: HFBlock) -> HFStep:
    """The cache goes by position, since its keyword differs between Hugging Face's versions."""
    forward = hf_classes("gpt2").block.forward
    return lambda x, call: forward(block, x, call.cache, call.mask)


def reference(block: HFBlock) -> dict[str, HFStep]:
    from torch.nn import Identity

    attention = copy.deepcopy(block.attn, {id(parameter): parameter for parameter in block.parameters()})
    attention.c_attn = attention.c_proj = Identity()
    return {
        "ln_1": lambda x, call: block.ln_1(x),
        "qkv": lambda x, call: block.attn.c_attn(x),
        "attention": lambda qkv, call: attention(qkv, call.cache)[0],
        "proj": lambda x, call: block.attn.c_proj(x),
        "ln_2": lambda x, call: block.ln_2(x),
        "mlp": lambda x, call: block.mlp(x),
    }


FAMILY = Family(
    name="gpt2",
    model_types=("gpt2",),
    architecture=GPT2Architecture,
    sized=sized,
    read_config=lambda config: msgspec.convert(config, GPT2Architecture),
    signatures=SIGNATURES,
    parameters=PARAMETERS,
    attention="attn",
    activation="GELU",
    layout=ModelLayout(body="transformer", embeddings="wte", positions="wpe", dropout="drop", blocks="h", norm="ln_f"),
    hf_classes=hf_classes,
    read_hparams=read_hparams,
    stock=stock,
    reference=reference,
    randomise=randomise,
)
