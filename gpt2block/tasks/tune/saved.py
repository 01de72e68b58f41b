"""The winner as a config: a YAML file of the keys that choose its kernels and set their tunables."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpt2block.core.errors import UsageError
from gpt2block.core.family import BLOCK
from gpt2block.report.format import spelled
from gpt2block.results.job import Variant
from gpt2block.tasks.common.variants import flatten
from gpt2block.user_kernels.files import Choice, KernelFile

NAME = "tuned.yaml"
MOST_BYTES = 20_000
PLAIN_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z]\w*", re.IGNORECASE | re.ASCII)  # needs no quotes

Settings = dict[str, str | dict[str, dict[str, bool | int | float | str]]]


def settings_of(variant: Variant) -> dict[str, Any]:
    whole = isinstance(variant.impl, KernelFile)
    choices = {BLOCK if whole else "impl": variant.impl, **variant.swaps}
    settings: dict[str, Any] = {key: typed(choice) for key, choice in choices.items()}
    if variant.launch != "auto":
        settings["launch"] = variant.launch
    return settings | {"params": {key: dict(tunables) for key, tunables in variant.params.items()}}


def overrides_of(variant: Variant) -> Iterator[str]:
    for key, value in flatten(settings_of(variant)).items():
        needs_quotes = key.startswith("params.") and isinstance(value, str) and not PLAIN_TEXT.fullmatch(value)
        yield f"{key}={value!r}" if needs_quotes else f"{key}={spelled(value)}"


def typed(choice: Choice) -> str:
    """A file outside the current folder has only its last part as its name."""
    if not isinstance(choice, KernelFile):
        return choice
    return choice.name if choice.path.is_relative_to(Path.cwd()) else str(choice.path)


def text_of(variant: Variant, comment: str) -> str:
    lines = (f"# {line}\n" for line in textwrap.wrap(comment, 118))
    return "".join(lines) + msgspec.yaml.encode(settings_of(variant)).decode()


def read(name: str) -> dict[str, Any]:
    """`name` is the file, or the folder of the tuning that wrote it."""
    hint = f"Name the {NAME} that task=tune wrote, or its folder."
    try:
        path = Path(name).expanduser()
        with (path / NAME if path.is_dir() else path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, RuntimeError) as error:  # the second is for ~ with an unknown user
        raise UsageError(f"tuned={name} cannot be read ({getattr(error, 'strerror', error)}). {hint}") from error
    if len(content) > MOST_BYTES:
        raise UsageError(f"tuned={name} is larger than the limit of {MOST_BYTES:,} bytes. {hint}")
    try:
        return msgspec.yaml.decode(content, type=Settings)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"tuned={name} is not a tuned config ({' '.join(str(error).split())}). {hint}") from error
