"""The options of Hydra's config groups, read without composing a whole config."""

from importlib import resources
from typing import TypeVar, cast

from omegaconf import OmegaConf

from gpt2block.core import registry
from gpt2block.tasks.common.config import Option

PACKAGE = "gpt2block.configs"

Schema = TypeVar("Schema")


def in_files(group: str, schema: type[Schema]) -> dict[str, Schema]:
    folder = resources.files(PACKAGE) / group
    files = sorted((file for file in folder.iterdir() if file.name.endswith(".yaml")), key=lambda file: file.name)
    texts = {file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8") for file in files}
    merged = {name: OmegaConf.merge(schema, OmegaConf.create(text)) for name, text in texts.items()}
    return {name: cast(Schema, OmegaConf.to_object(option)) for name, option in merged.items()}


def impls() -> dict[str, Option]:
    """Those of the registry, and then the modules that a user has added, each with its file if it has one."""
    registered = {name: Option(name, entry.summary, entry.backend) for name, entry in registry.IMPLS.items()}
    added = {name: Option(name, "added to impls/") for name in registry.names() if name not in registered}
    return registered | added | in_files("impl", Option)
