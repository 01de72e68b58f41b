"""Finds the keys that were set for one of LeetGPU's tasks, which would ignore them."""

from collections.abc import Container
from dataclasses import fields

from gpt2block.cli.contenders import flatten
from gpt2block.cli.schema import Config

ALWAYS_SET = ("task", "gpu", "seed", "timeout")
HARMLESS = ("model=auto", "profile=none", "workload=prefill", "workload=leetgpu")  # defaults, and the tasks' own case


def unread(config: Config, read: Container[str]) -> list[str]:
    """As they were typed, in the order of the schema."""
    keys = [field.name for field in fields(config) if field.name not in ALWAYS_SET and field.name not in read]
    changed = {key: value for key in keys if (value := getattr(config, key)) != getattr(Config(), key)}
    values = {key: getattr(value, "name", value) for key, value in changed.items()}
    typed = [f"{key}={','.join(map(str, v)) if isinstance(v, list) else v}" for key, v in flatten(values).items()]
    return [argument for argument in typed if argument not in HARMLESS]
