"""Turns `model=` into a path and an architecture. Only a pickle that no config describes makes it import PyTorch."""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import Sizes
from gpt2block.families import by_model_type
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.models.checkpoints.config import LENIENT, SIZES, architecture_in, family_in, read_config, with_model_args
from gpt2block.models.checkpoints.files import CONFIG, STANDARD, SUFFIXES, chosen_file, folder_of
from gpt2block.models.checkpoints.hub import PRETRAINED, Unavailable, fetch
from gpt2block.models.checkpoints.reader import CheckpointReader
from gpt2block.models.checkpoints.tensors import PretrainedReader, TensorReader
from gpt2block.results.job import Model

log = logging.getLogger(__name__)

DEFAULT_LAYER = 5
HEAD_SIZE = 64  # in every GPT-2 that OpenAI released
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def random_model(width: int, heads: int | None, model_type: str = LENIENT, **sizes: int | None) -> Model:
    """`sizes` are the other fields of `Sizes`."""
    require_choice("family", model_type, by_model_type())
    head_dim = sizes.get("head_dim") or HEAD_SIZE
    if heads is None and width % head_dim:
        which = "the head size" if sizes.get("head_dim") else "the default head size"
        raise UsageError(f"width={width} is not a multiple of {head_dim}, {which}. Give heads= as well.")
    family = by_model_type()[model_type]
    return Model("random", family.sized(model_type, Sizes(width, heads or width // head_dim, **sizes)))


def open_checkpoint(model: Model) -> TensorReader:
    assert model.folder
    if model.architecture.model_type == LENIENT:
        return CheckpointReader(model.name, model.folder)
    return PretrainedReader(model.name, model.folder, model.family.layout)


def pretrained_or_random(layer: int | None) -> Model:
    folder = pretrained_folder()
    return describe(PRETRAINED, folder, layer) if folder else Model("random", GPT2Architecture())


@functools.cache  # for one command, so that the jobs of a sweep ask once and all get the same weights
def pretrained_folder() -> Path | None:
    try:
        return fetch(PRETRAINED)
    except UsageError as error:
        cause = error.cause if isinstance(error, Unavailable) else error
        log.warning("GPT-2 is not cached and cannot be downloaded (%s), so the weights are random.", cause)
        return None


def named(name: str, layer: int | None, whole: bool = True) -> Model:
    """A folder, a weights file or a hub name. It never falls back to another model.

    Unless it is wanted `whole`, the shards of later layers need not be downloaded.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if path.is_dir() or (path.name == CONFIG and path.is_file()):
            folder = folder_of(path).resolve()
            return describe(folder.name, folder, layer)
        if path.is_file():  # a link, as in Hugging Face's cache, keeps its own name and neighbours
            return describe(path.name, path.parent.resolve() / path.name, layer)
    except OSError as error:
        advice = "Check the path and its permissions."
        raise UsageError(f"model={name} cannot be read ({error.strerror}). {advice}") from error
    if path.suffix in SUFFIXES:
        raise UsageError(f"model={name} does not exist. Check the path, which starts from {Path.cwd()} if relative.")
    if not HUB_NAME.fullmatch(name):
        raise UsageError(f"model={name} is neither a folder nor a hub name. Try model={PRETRAINED} or model=random.")
    return describe(name, fetch(name, None if whole else DEFAULT_LAYER if layer is None else layer), layer)


def describe(name: str, path: Path, layer: int | None) -> Model:
    config = read_config(name, folder_of(path))
    if config.get("model_type", LENIENT) == LENIENT:
        return describe_leniently(name, path, config, layer)
    layers = PretrainedReader(name, path, family_in(config).layout).layers
    return Model(name, architecture_in(name, config), chosen_layer(name, layers, layer), folder=path, depth=len(layers))


def describe_leniently(name: str, path: Path, config: dict[str, Any], layer: int | None) -> Model:
    """A GPT-2. Leaves the weights unopened if they have a standard name and a full config."""
    substituted = False
    if chosen_file(name, path).name in STANDARD and config.keys() >= set(SIZES):
        layers: Sequence[int] = range(config["n_layer"])
    else:
        checkpoint = CheckpointReader(name, path)
        config = completed(config, checkpoint)
        layers = checkpoint.layers
        substituted = bool(checkpoint.model_args) and "activation_function" not in config
    if substituted:
        change = "Kernels and reference here use GPT-2's tanh GELU, which is within 0.0005 of it."
        log.warning("%s is from nanoGPT, which uses the erf GELU. %s", name, change)
    architecture = msgspec.convert(config, GPT2Architecture)
    if architecture.n_embd % architecture.n_head:
        raise UsageError(
            f"model={name} has n_head={architecture.n_head}, which does not divide n_embd={architecture.n_embd}. "
            f"Set n_head in its {CONFIG}."
        )
    if config.get("reorder_and_upcast_attn"):
        log.warning("%s sets reorder_and_upcast_attn, which changes only rounding. Here dtype= decides that.", name)
    layer = chosen_layer(name, layers, layer)
    return Model(name, architecture, layer, folder=path, gelu_substituted=substituted, depth=len(layers))


def completed(config: dict[str, Any], checkpoint: CheckpointReader) -> dict[str, Any]:
    """Adds what the checkpoint itself shows, and says what had to be assumed."""
    name, width, inner = checkpoint.name, checkpoint.width, checkpoint.inner
    if checkpoint.model_args:
        config = with_model_args(name, config, checkpoint.model_args)
    if checkpoint.is_one_block and config.get("scale_attn_by_inverse_layer_idx"):
        raise UsageError(
            f"model={name} is one block with no index, and scale_attn_by_inverse_layer_idx needs that. "
            "Save its keys with h.<index>. in front."
        )
    if "n_head" not in config and "model_type" not in config:  # with a model_type, Hugging Face's default holds
        advice = f'put a {CONFIG} beside the weights, as in {{"n_head": 4}}'
        if width % HEAD_SIZE:
            raise UsageError(
                f"model={name} has width {width}, and nothing gives its number of heads. To say it, {advice}."
            )
        config = config | {"n_head": width // HEAD_SIZE}
        assumed = f"n_head={config['n_head']}, and GPT-2's GELU, eps and attention scale unless set"
        log.warning("%s does not give its number of heads. Assuming %s. To change that, %s.", name, assumed, advice)
    return {"n_embd": width, "n_inner": None if inner == 4 * width else inner} | config


def chosen_layer(name: str, layers: Sequence[int], layer: int | None) -> int:
    if layer is None:
        return DEFAULT_LAYER if DEFAULT_LAYER in layers else layers[-1]
    if layer not in layers:
        first, last = layers[0], layers[-1]
        choices = f"{first} to {last}" if last - first + 1 == len(layers) > 1 else ", ".join(map(str, layers))
        raise UsageError(f"layer={layer} is not a block of {name}, which has {len(layers)}. Choose from {choices}.")
    return layer
