"""Turns `tuned=FILE` into the overrides that the file holds, as if they had been typed before the others."""

from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser

from gpt2block.cli import arguments
from gpt2block.cli.schema import KEYS
from gpt2block.core.errors import UsageError
from gpt2block.report.format import spelled
from gpt2block.tasks.common.variants import flatten
from gpt2block.tasks.tune import saved

KEY = "tuned"
HELD = ("impl", *(name for name, key in KEYS.items() if key.syntax == "kernel"), "launch", "params")


def expanded(overrides: Sequence[str]) -> list[str]:
    by_key = {override.partition("=")[0]: override for override in overrides}
    if not (named := by_key.pop(KEY, None)):
        return list(overrides)
    name = str(OverridesParser.create().parse_override(named).value())
    held = {override.partition("=")[0]: override for override in overrides_in(name)}
    return list((held | by_key).values())


def overrides_in(name: str) -> tuple[str, ...]:
    settings = saved.read(name)
    if stray := next((key for key in settings if key not in HELD), None):
        raise UsageError(f"{KEY}={name} has the key '{stray}'. A tuned config holds only {', '.join(HELD)}.")
    typed = []
    for key, value in flatten(settings).items():
        is_text = key.startswith("params") and isinstance(value, str)
        typed.append(f"{key}={arguments.quoted(value) if is_text else spelled(value)}")
    try:
        return arguments.parse(typed).overrides
    except UsageError as error:
        raise UsageError(f"In {KEY}={name}: {error}") from error
