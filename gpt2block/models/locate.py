"""Turns `model=` into files on disk and an architecture. Importing this does not import PyTorch."""

import json
import logging
import re
import threading
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpt2block.job import Architecture, Model, Refusal

log = logging.getLogger(__name__)

PRETRAINED = "openai-community/gpt2"
DEFAULT_LAYER = 5
PATIENCE = 3.0  # seconds to wait for the hub's first answer
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
REQUIRED, TOKENIZER = ("config.json", "model.safetensors"), "tokenizer.json"


def random_model(width: int, heads: int | None) -> Model:
    if heads is None and width % 64:
        raise Refusal(f"width={width} is not a multiple of 64, the default head size. Give heads= as well.")
    heads = heads or width // 64
    if width % heads:
        raise Refusal(f"heads={heads} does not divide width={width}. Choose a divisor, or leave heads out.")
    return Model("random", Architecture(width, heads))


def pretrained_or_random(layer: int | None) -> Model:
    try:
        folder = fetch(PRETRAINED)
    except Refusal:
        log.warning("GPT-2 is not cached and cannot be downloaded, so the weights are random.")
        return Model("random", Architecture())
    return read_folder(PRETRAINED, folder, layer)


def named(name: str, layer: int | None) -> Model:
    """A folder or a hub name. It never falls back to another model."""
    path = Path(name).expanduser()
    if path.is_dir():
        return read_folder(path.resolve().name, path.resolve(), layer)
    if path.exists():
        raise Refusal(f"model={name} is a file. Give the folder that holds {' and '.join(REQUIRED)}.")
    if not HUB_NAME.fullmatch(name):
        raise Refusal(f"model={name} is neither a folder nor a hub name. Try model={PRETRAINED} or model=random.")
    return read_folder(name, fetch(name), layer)


def read_folder(name: str, folder: Path, layer: int | None) -> Model:
    config = read_config(name, folder)
    for key in ("n_layer", "n_embd", "n_head"):
        if not isinstance(size := config.get(key, 1), int) or size < 1:
            raise Refusal(f"model={name} has {key}={size!r} in its config.json. Make that a whole number above 0.")
    layers = config.get("n_layer", 12)
    layer = min(DEFAULT_LAYER, layers - 1) if layer is None else layer
    if layer >= layers:
        raise Refusal(f"layer={layer} is past the end of {name}, which has {layers}. Choose from 0 to {layers - 1}.")
    given = {field.name: config[field.name] for field in fields(Architecture) if field.name in config}
    return Model(name, Architecture(**given), layer, folder)


def read_config(name: str, folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Refusal(
            f"model={name} has no readable config.json ({error}). Give a folder written by save_pretrained."
        ) from error
    if not isinstance(config, dict) or config.get("model_type") != "gpt2":
        found = config.get("model_type") if isinstance(config, dict) else None
        raise Refusal(f"model={name} has model_type {found}, and gpt2 is needed. Try model={PRETRAINED}.")
    return config


def fetch(name: str) -> Path:
    """The model's folder in Hugging Face's cache. A model that is already there costs no network call."""
    import huggingface_hub as hub

    try:
        cached = [hub.try_to_load_from_cache(name, file) for file in (*REQUIRED, TOKENIZER)]
        has_weights = all(isinstance(path, str) for path in cached[:-1])
        if has_weights and cached[-1] is not None:  # the cache also remembers a file that the hub does not have
            return Path(str(cached[0])).parent
        if (problem := unreachable(name)) is None:
            return download(name)
        if has_weights:
            return Path(str(cached[0])).parent
    except Refusal:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors, which differ by version
        problem = first_line(error)
    raise Refusal(
        f"model={name} is not a folder, is not cached and cannot be downloaded ({problem}). "
        "Check the name, or give a folder, or model=random."
    )


def download(name: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    log.info("Downloading %s", name)
    folder = Path(hub.hf_hub_download(name, "config.json")).parent
    read_config(name, folder)  # before gigabytes of some other kind of model
    hub.hf_hub_download(name, "model.safetensors")
    try:
        hub.hf_hub_download(name, TOKENIZER)
    except EntryNotFoundError:
        log.info("%s has no %s", name, TOKENIZER)
    return folder


def unreachable(name: str) -> str | None:
    """Why the hub does not offer `name`, if it does not. Asks from a thread, since a name look-up has no timeout."""
    import huggingface_hub as hub

    answers: list[str | None] = []

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=PATIENCE)
            answers.append(None)
        except Exception as error:
            answers.append(first_line(error))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return answers[0] if answers else f"no answer in {PATIENCE:g} s"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
