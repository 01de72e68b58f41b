"""Reads and checks the settings in a `config.json` or in nanoGPT's `model_args`."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints.files import CONFIG

ALIASES = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}  # GPT2Config's
REFUSED = {
    "add_cross_attention": "the block has self-attention only",
    "auto_map": "the model's own code is never run",
    "pruned_heads": "every block must have all its heads",
    "quantization_config": "the weights must be floats",
}
NANOGPT_SIZES = ("n_layer", "n_head", "n_embd")
NANOGPT_OTHERS = ("bias", "block_size", "vocab_size", "dropout")  # the tensors show these, or only training uses them

Rule = tuple[Callable[[Any], bool], str]
SIZE: Rule = (lambda value: type(value) is int and value > 0, "a whole number above 0")
SWITCH: Rule = (lambda value: type(value) is bool, "true or false")
RULES: Mapping[str, Rule] = {
    "n_layer": SIZE,
    "n_embd": SIZE,
    "n_head": SIZE,
    "n_inner": (lambda value: value is None or SIZE[0](value), "null or a whole number above 0"),
    "activation_function": (lambda value: type(value) is str, 'a name such as "gelu_new"'),
    "layer_norm_epsilon": (lambda value: type(value) in (int, float) and 0 < value < math.inf, "a number above 0"),
    "scale_attn_weights": SWITCH,
    "scale_attn_by_inverse_layer_idx": SWITCH,
    "reorder_and_upcast_attn": SWITCH,
}


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """Empty if the folder has no config. A config may be partial, and may leave out model_type."""
    if not (folder / CONFIG).exists():
        return {}
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"model={name} has a {CONFIG} that cannot be read ({error}). Correct or remove it.") from error
    if not isinstance(config, dict):
        raise UsageError(
            f'model={name} has a {CONFIG} that is no JSON object. Start it with {{"model_type": "gpt2", ...'
        )
    if (kind := config.get("model_type", "gpt2")) != "gpt2":
        raise UsageError(f"model={name} has model_type {kind} in its {CONFIG}, and gpt2 is needed. Give a GPT-2.")
    for key, reason in REFUSED.items():
        if config.get(key):
            raise UsageError(f"model={name} sets {key} in its {CONFIG}, and {reason}. Give a plain GPT-2.")
    config |= {key: config[alias] for alias, key in ALIASES.items() if alias in config}
    check(name, config, CONFIG)
    if "layer_norm_epsilon" in config:
        config["layer_norm_epsilon"] = float(config["layer_norm_epsilon"])
    return config


def with_model_args(name: str, config: Mapping[str, Any], model_args: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [str(key) for key in model_args if key not in (*NANOGPT_SIZES, *NANOGPT_OTHERS)]:
        raise UsageError(
            f"model={name} has {', '.join(unknown)} in its model_args, which nanoGPT does not have. "
            'If the block is still GPT-2\'s, save the weights alone: torch.save(checkpoint["model"], path).'
        )
    sizes = {key: model_args[key] for key in NANOGPT_SIZES if key in model_args}
    check(name, sizes, "model_args")
    for key, size in sizes.items():
        if config.get(key, size) != size:
            raise UsageError(
                f"model={name} has {key}={size} in its model_args, and the {CONFIG} beside it has {config[key]}. "
                f"Correct or remove the {CONFIG}."
            )
    return {**config, **sizes}


def check(name: str, settings: Mapping[str, Any], source: str) -> None:
    for key, (holds, expected) in RULES.items():
        if key in settings and not holds(settings[key]):
            raise UsageError(f"model={name} has {key}={settings[key]!r} in its {source}. Make that {expected}.")
