"""Reads and checks the settings in a `config.json` or in nanoGPT's `model_args`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import Architecture, Family
from gpt2block.families import by_model_type
from gpt2block.models.checkpoints.files import CONFIG
from gpt2block.results import documents
from gpt2block.results.job import Positive

LENIENT = "gpt2"  # the model type whose checkpoints need no config, and the one that is assumed
MOST_LAYERS, MOST_FEATURES = 10_000, 10**7
Layers = Annotated[int, msgspec.Meta(gt=0, le=MOST_LAYERS)]
Features = Annotated[int, msgspec.Meta(gt=0, le=MOST_FEATURES)]
ALIASES = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}  # GPT2Config's
REFUSED = {
    "add_cross_attention": "the block has self-attention only",
    "auto_map": "the model's own code is never run",
    "pruned_heads": "every block must have all its heads",
    "quantization_config": "the weights must be floats",
}
SIZES = ("n_layer", "n_head", "n_embd")
SWITCHES = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn")
NANOGPT_OTHERS = ("bias", "block_size", "vocab_size", "dropout")  # the tensors show these, or only training uses them
TYPES: Mapping[str, tuple[Any, str]] = {  # each with its words in a message
    "n_layer": (Layers, f"a whole number above 0, and {MOST_LAYERS:,} at most"),
    **dict.fromkeys(("n_head", "n_embd"), (Features, f"a whole number above 0, and {MOST_FEATURES:,} at most")),
    **dict.fromkeys(SWITCHES, (bool, "true or false")),
    "n_inner": (Features | None, f"null or a whole number above 0, and {MOST_FEATURES:,} at most"),
    "activation_function": (str, 'a name such as "gelu_new"'),
    "layer_norm_epsilon": (Positive, "a number above 0"),
}


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """Empty if the folder has no config. A config may be partial, and may leave out model_type."""
    if not (folder / CONFIG).exists():
        return {}
    try:
        config = documents.parse(documents.read(folder / CONFIG))
    except (OSError, ValueError) as error:
        raise UsageError(f"model={name} has a {CONFIG} that cannot be read ({error}). Correct or remove it.") from error
    if not isinstance(config, dict):
        start = '{"model_type": "gpt2", ...'
        raise UsageError(f"model={name} has a {CONFIG} that is no JSON object. Start it with {start}")
    if (kind := config.get("model_type", LENIENT)) not in (known := list(by_model_type())):
        raise UsageError(f"model={name} has model_type {kind} in its {CONFIG}. Give one of {', '.join(known)}.")
    for key, reason in REFUSED.items():
        if config.get(key):
            raise UsageError(f"model={name} sets {key} in its {CONFIG}, and {reason}. Give a plain {kind} model.")
    if kind != LENIENT:
        architecture_in(name, config)
        return config | checked(name, config, CONFIG, {"num_hidden_layers": TYPES["n_layer"]})
    config |= {key: config[alias] for alias, key in ALIASES.items() if alias in config}
    return config | checked(name, config, CONFIG)


def family_in(config: Mapping[str, Any]) -> Family:
    return by_model_type()[config.get("model_type", LENIENT)]


def architecture_in(name: str, config: Mapping[str, Any]) -> Architecture:
    try:
        return family_in(config).read_config(config)
    except Unsupported as error:
        raise Unsupported(f"In model={name}, {error}") from None
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"model={name} has a {CONFIG} with a wrong entry ({error}). Correct it.") from None


def with_model_args(name: str, config: Mapping[str, Any], model_args: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [str(key) for key in model_args if key not in (*SIZES, *NANOGPT_OTHERS)]:
        raise UsageError(
            f"model={name} has {', '.join(unknown)} in its model_args, which nanoGPT does not have. "
            'If the block is still GPT-2\'s, save the weights alone: torch.save(checkpoint["model"], path).'
        )
    sizes = checked(name, model_args, "model_args")
    for key, size in sizes.items():
        if config.get(key, size) != size:
            raise UsageError(
                f"model={name} has {key}={size} in its model_args, and the {CONFIG} beside it has {config[key]}. "
                f"Correct or remove the {CONFIG}."
            )
    return {**config, **sizes}


def checked(
    name: str, settings: Mapping[str, Any], source: str, types: Mapping[str, tuple[Any, str]] = TYPES
) -> dict[str, Any]:
    """Those that `types` lists, each in its type."""
    known = {}
    for key, (kind, words) in types.items():
        try:
            if key in settings:
                known[key] = msgspec.convert(settings[key], kind)
        except msgspec.ValidationError:
            raise UsageError(f"model={name} has {key}={settings[key]!r} in its {source}. Make that {words}.") from None
    return known
