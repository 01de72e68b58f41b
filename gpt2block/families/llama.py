"""Llama, Qwen2 and Qwen3: RMSNorm, RoPE, grouped heads and a SwiGLU MLP, with `(out, in)` weights.

Qwen2 adds biases to q, k and v. Qwen3 puts each head of q and k through an RMSNorm before RoPE.
"""

import copy
import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import msgspec

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import (
    BLOCK,
    SHARED,
    BlockCall,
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
from gpt2block.native.abi import LlamaArgs

MODEL_TYPES = ("llama", "qwen2", "qwen3")
STATIC_ROPES = ("default", "linear", "llama3", "yarn", "proportional")  # the others change with the text's length
SILUS = ("silu", "swish")
QKV_GAIN = 1.5  # gives random scores a standard deviation above 2, so that attention is peaked and a wrong scale shows
ROTARY = "rotary_emb"
ROWS, Q, KV = "rows width", "batch seq heads head_dim", "batch keys kv_heads head_dim"

QKV_WEIGHTS = {
    "q_weight": "attention_width width",
    "k_weight": "kv_width width",
    "v_weight": "kv_width width",
    "q_bias": "attention_width",
    "k_bias": "kv_width",
    "v_bias": "kv_width",
    "q_norm": "head_dim",
    "k_norm": "head_dim",
    "inv_freq": "frequencies",
}
PROJ_WEIGHTS = {"o_weight": "width attention_width", "o_bias": "width"}
MLP_WEIGHTS = {"gate_weight": "inner width", "up_weight": "inner width", "down_weight": "width inner"}
SIGNATURES = {
    "layernorm": Signature("rms_norm", {"x": ROWS, "norm_weight": "width"}, ROWS, {"eps": float}),
    "qkv": Signature(
        "qkv_rope",
        {"x": ROWS, **QKV_WEIGHTS, "positions": "rows"},
        "rows qkv_width",
        {"eps": float, "rope_scale": float},
    ),
    "attention": Signature("grouped_attention", {"q": Q, "k": KV, "v": KV}, Q, {"causal": bool, "scale": float}),
    "proj": Signature("o_proj", {"x": "rows attention_width", **PROJ_WEIGHTS, "residual": ROWS}, ROWS),
    "mlp": Signature("gated_mlp", {"x": ROWS, **MLP_WEIGHTS, "residual": ROWS}, ROWS),
    BLOCK: Signature(
        "llama_block",
        {"x": "batch seq width", "weights": "the block's state dict"},
        "batch seq width",
        {"eps": float, "rope_scale": float, "causal": bool, "scale": float},
    ),
}
SIGNATURES |= {
    "layernorm+qkv": fusion("rms_norm_qkv_rope", SIGNATURES["layernorm"], SIGNATURES["qkv"]),
    "attention+proj": fusion("grouped_attention_o_proj", SIGNATURES["attention"], SIGNATURES["proj"]),
    "proj+layernorm": fusion("o_proj_rms_norm", SIGNATURES["proj"], SIGNATURES["layernorm"]),
    "layernorm+mlp": fusion("rms_norm_gated_mlp", SIGNATURES["layernorm"], SIGNATURES["mlp"]),
}
QKV_BIASES = tuple(f"self_attn.{name}_proj.bias" for name in "qkv")
HEAD_NORMS = tuple(f"self_attn.{name}_norm.weight" for name in "qk")
PROJ_BIAS = "self_attn.o_proj.bias"
OPTIONAL = (*QKV_BIASES, *HEAD_NORMS, PROJ_BIAS)
PARAMETERS = {
    "ln_1": ("input_layernorm.weight",),
    "qkv": (*(f"self_attn.{name}_proj.weight" for name in "qkv"), *QKV_BIASES, *HEAD_NORMS, f"{ROTARY}.inv_freq"),
    "attention": (),
    "proj": ("self_attn.o_proj.weight", PROJ_BIAS),
    "ln_2": ("post_attention_layernorm.weight",),
    "mlp": tuple(f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
}

Size = Annotated[int, msgspec.Meta(gt=0, le=10**7)]


@dataclass(frozen=True)
class LlamaArchitecture:
    family: ClassVar[str] = "llama"
    model_type: str
    hidden_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    intermediate_size: Size
    rms_norm_eps: Annotated[float, msgspec.Meta(gt=0, lt=1e300)] = 1e-6
    attention_bias: bool = False
    max_position_embeddings: Annotated[int, msgspec.Meta(gt=0, lt=2**31)] = 2048
    rope_parameters: dict[str, float | int | str | None] = field(default_factory=dict, hash=False)

    @property
    def hparams(self) -> Hyperparameters:
        """Without `rope_scale`, which only transformers can work out."""
        biases = QKV_BIASES if self.model_type == "qwen2" else (*QKV_BIASES, PROJ_BIAS) * self.attention_bias
        present = *biases, *HEAD_NORMS * (self.model_type == "qwen3")
        return Hyperparameters(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            inner=self.intermediate_size,
            eps=self.rms_norm_eps,
            scale=self.head_dim**-0.5,
            lacks=tuple(key for key in OPTIONAL if key not in present),
        )


def sized(model_type: str, sizes: Sizes) -> LlamaArchitecture:
    """Unless they are given, the proportions are those of Llama-3.2-1B."""
    width, heads, kv_heads, head_dim, inner = sizes
    if width % heads and (head_dim is None or model_type == "llama"):  # Hugging Face's Llama insists
        raise UsageError(f"heads={heads} does not divide width={width}. Choose a divisor, or leave heads out.")
    group = next(group for group in (4, 3, 2, 1) if heads % group == 0)
    sizes = Sizes(width, heads, kv_heads or heads // group, head_dim or width // heads, inner or 4 * width)
    rope = {"rope_type": "default", "rope_theta": 500_000.0}
    architecture = LlamaArchitecture(model_type, *sizes, 1e-5, False, 131_072, rope)  # type: ignore[arg-type]
    require_heads(architecture.hparams)
    return architecture


def read_config(config: Mapping[str, Any]) -> LlamaArchitecture:
    """A file from before transformers 5 has `rope_theta` and `rope_scaling` in place of `rope_parameters`."""
    model_type = config["model_type"]
    width, heads = config.get("hidden_size", 0), config.get("num_attention_heads", 1)
    is_sized = isinstance(width, int) and isinstance(heads, int) and width >= heads > 0  # or the conversion says why
    rope = msgspec.convert(config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any])
    rope = {"rope_theta": config.get("rope_theta", 10_000.0), "rope_type": rope.pop("type", "default")} | rope
    windowed = config.get("use_sliding_window") and config.get("sliding_window", True)
    if windowed and config.get("max_window_layers", 28) < config.get("num_hidden_layers", math.inf):
        raise Unsupported("use_sliding_window=true is not supported: attention here sees every earlier token.")
    require_options({**config, **rope})
    defaults = {"num_key_value_heads": heads, "head_dim": width // heads if is_sized and model_type != "qwen3" else 128}
    given = {key: value for key, value in config.items() if value is not None}
    architecture = msgspec.convert(defaults | given | {"rope_parameters": rope}, LlamaArchitecture)
    require_heads(architecture.hparams)
    return architecture


def require_options(config: Mapping[str, Any]) -> None:
    """`config` has RoPE's entries beside the others."""
    if (activation := config.get("hidden_act", "silu")) not in SILUS:
        raise Unsupported(f"hidden_act={activation} is not supported: the mlp stage is SwiGLU.")
    if config.get("mlp_bias"):
        raise Unsupported("mlp_bias=true is not supported: the mlp stage has no biases.")
    if (rope := config["rope_type"]) not in STATIC_ROPES:
        raise Unsupported(f"rope_type={rope} is not supported. These are: {', '.join(STATIC_ROPES)}.")
    if rope != "proportional" and config.get("partial_rotary_factor") not in (None, 1):
        raise Unsupported("partial_rotary_factor is not supported: RoPE turns all of a head's features.")


def require_heads(hparams: Hyperparameters) -> None:
    if hparams.heads % hparams.kv_heads:
        raise Unsupported(f"kv_heads={hparams.kv_heads} does not divide heads={hparams.heads}. Choose a divisor.")
    if hparams.head_dim % 2:
        raise Unsupported(f"head_dim={hparams.head_dim} is odd, and RoPE turns pairs of features. Make it even.")


def hf_module(model_type: str) -> Any:
    if model_type not in MODEL_TYPES:
        raise Unsupported(f"model_type={model_type} is not supported. Of Llama's kind, {', '.join(MODEL_TYPES)} are.")
    return importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")


def hf_class(model_type: str, name: str) -> Any:
    return getattr(hf_module(model_type), model_type.title() + name)


def hf_classes(model_type: str) -> HFClasses:
    from torch.nn import Linear

    names = "Config", "Model", "ForCausalLM", "DecoderLayer", "RMSNorm", "Attention", "MLP"
    config, model, language_model, block, norm, attention, mlp = (hf_class(model_type, name) for name in names)
    layers = {"input_layernorm": norm, "self_attn": attention, "post_attention_layernorm": norm, "mlp": mlp}
    matrices = *PARAMETERS["qkv"][:3], PARAMETERS["proj"][0], *PARAMETERS["mlp"]
    layers |= {key.removesuffix(".weight"): Linear for key in matrices}
    layers |= {key.removesuffix(".weight"): norm for key in HEAD_NORMS if model_type == "qwen3"}
    return HFClasses(config, model, language_model, block, norm, layers, hf_module(model_type).eager_attention_forward)


def rotary_of(block: HFBlock) -> Any:
    """The model's own module if the block knows it, or else one made from the config."""
    attn = block.self_attn
    stock_class = hf_class(attn.config.model_type, "RotaryEmbedding")
    if (rotary := getattr(block, SHARED, {}).get(ROTARY)) is None:
        with attn.o_proj.weight.device:
            return stock_class(attn.config)
    if type(rotary) is not stock_class:
        raise Unsupported(f"The model's {ROTARY} is a {type(rotary).__name__}, and must be a {stock_class.__name__}.")
    return rotary


def read_hparams(block: HFBlock) -> Hyperparameters:
    attn, config = block.self_attn, block.self_attn.config
    hf_module(config.model_type)
    if getattr(attn, "sliding_window", None) is not None:
        raise Unsupported(f"sliding_window={attn.sliding_window} is not supported: attention sees every earlier token.")
    require_options(vars(config) | config.rope_parameters)
    present = dict(block.named_parameters(remove_duplicate=False))
    if foreign := [key for key in present if not any(key in keys for keys in PARAMETERS.values())]:
        raise Unsupported(f"The block has {foreign[0]}, which no stage takes. Merge any adapters into the weights.")
    norms = (module for module in block.modules() if hasattr(module, "variance_epsilon"))
    eps, *others = sorted({norm.variance_epsilon for norm in norms})
    if others:
        raise Unsupported(f"The RMSNorms must share one eps, and have {eps} and {others[0]}.")
    inner, width = block.mlp.up_proj.weight.shape
    hparams = Hyperparameters(
        width=width,
        heads=len(attn.q_proj.weight) // attn.head_dim,
        kv_heads=len(attn.k_proj.weight) // attn.head_dim,
        head_dim=attn.head_dim,
        inner=inner,
        eps=eps,
        scale=attn.scaling,
        lacks=tuple(key for key in OPTIONAL if key not in present),
    )
    require_heads(hparams)
    return replace(hparams, rope_scale=float(rotary_of(block).attention_scaling))


def cos_and_sin(rotary: Any, x: Any, call: BlockCall) -> tuple[Any, Any]:
    import torch

    return rotary(x, torch.arange(x.shape[1], device=x.device)[None] if call.positions is None else call.positions)


def stock(block: HFBlock) -> HFStep:
    """The cache goes by position, since its keyword differs between Hugging Face's versions."""
    forward, rotary = hf_class(block.self_attn.config.model_type, "DecoderLayer").forward, rotary_of(block)
    return lambda x, call: forward(block, x, call.mask, None, call.cache, False, cos_and_sin(rotary, x, call))


def reference(block: HFBlock) -> dict[str, HFStep]:
    import torch

    attn, rotary, hparams = block.self_attn, rotary_of(block), read_hparams(block)
    rotate = hf_module(attn.config.model_type).apply_rotary_pos_emb

    def qkv(x: Any, call: BlockCall) -> Any:
        q, k = (layer(x).unflatten(-1, (-1, attn.head_dim)) for layer in (attn.q_proj, attn.k_proj))
        if hasattr(attn, "q_norm"):
            q, k = attn.q_norm(q), attn.k_norm(k)
        q, k = rotate(q, k, *cos_and_sin(rotary, x, call), unsqueeze_dim=2)
        return torch.cat([q.flatten(2), k.flatten(2), attn.v_proj(x)], -1)

    alone = copy.copy(attn)  # whose own attributes hide the layers that it shares
    sizes = hparams.attention_width, hparams.kv_width, hparams.kv_width
    vars(alone).update({f"{name}_proj": lambda qkv, i=i: qkv.split(sizes, -1)[i] for i, name in enumerate("qkv")})
    vars(alone).update(dict.fromkeys(("q_norm", "k_norm", "o_proj"), torch.nn.Identity()))

    def attention(qkv: Any, call: BlockCall) -> Any:
        ones = qkv.new_ones(1, 1, attn.head_dim)
        return alone(qkv, (ones, 0 * ones), None, call.cache)[0]

    return {
        "ln_1": lambda x, call: block.input_layernorm(x),
        "qkv": qkv,
        "attention": attention,
        "proj": lambda x, call: attn.o_proj(x),
        "ln_2": lambda x, call: block.post_attention_layernorm(x),
        "mlp": lambda x, call: block.mlp(x),
    }


def randomise(block: HFBlock, generator: Any, output_gain: float) -> None:
    """With the non-zero biases and varied norm weights that Hugging Face's own initialisation lacks."""
    for key, parameter in block.named_parameters():
        gain = output_gain if "o_proj" in key or "down_proj" in key else QKV_GAIN if "self_attn" in key else 1
        if "norm" in key:
            parameter.normal_(gain, 0.2, generator=generator)
        else:
            fan_in = parameter.shape[1] if parameter.dim() == 2 else 4
            parameter.normal_(0, gain * fan_in**-0.5, generator=generator)


def linearise(block: HFBlock) -> None:
    from torch.nn import Identity

    rotary = copy.deepcopy(rotary_of(block))
    rotary.inv_freq.zero_()
    rotary.attention_scaling = 1.0
    setattr(block, SHARED, {ROTARY: rotary})
    if hasattr(block.self_attn, "q_norm"):
        block.self_attn.q_norm = block.self_attn.k_norm = Identity()


FAMILY = Family(
    name="llama",
    model_types=MODEL_TYPES,
    architecture=LlamaArchitecture,
    sized=sized,
    read_config=read_config,
    signatures=SIGNATURES,
    c_args=LlamaArgs,
    parameters=PARAMETERS,
    shared={ROTARY: rotary_of},
    attention="self_attn",
    activation="SiLU",
    layout=ModelLayout(body="model", embeddings="embed_tokens", blocks="layers", norm="norm"),
    hf_classes=hf_classes,
    read_hparams=read_hparams,
    stock=stock,
    reference=reference,
    randomise=randomise,
    linearise=linearise,
    random_mean=0.25,  # so that a norm which subtracts it is wrong at any width
)
