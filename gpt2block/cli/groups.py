"""Reads the options of a config group without composing a whole config."""

import functools
from importlib import resources
from typing import TypeVar, cast

from omegaconf import OmegaConf

PACKAGE = "gpt2block.configs"
GROUPS = ("task", "profile", "gpu", "workload", "impl")

Option = TypeVar("Option")


@functools.cache
def names(group: str) -> list[str]:
    files = (resources.files(PACKAGE) / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def options(group: str, schema: type[Option]) -> list[Option]:
    texts = ((resources.files(PACKAGE) / group / f"{name}.yaml").read_text(encoding="utf-8") for name in names(group))
    return [cast(Option, OmegaConf.to_object(OmegaConf.merge(schema, OmegaConf.create(text)))) for text in texts]
