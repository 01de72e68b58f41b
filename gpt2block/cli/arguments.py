"""Rewrites what people type into overrides that Hydra reads as they were meant."""

import difflib
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.types import Quote, QuotedString

from gpt2block.cli.schema import KEYS
from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.family import BLOCK, FUSIONS, SWAPS
from gpt2block.core.fusions import canonical, identifier
from gpt2block.user_kernels.files import is_path

SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
TUNABLE = re.compile(r"params\.\w+(\+\w+)?\.\w+", re.ASCII)
FILE_KEYS = "|".join(map(re.escape, (*SWAPS, *map(identifier, FUSIONS), BLOCK)))
FILE_IN_VS = re.compile(  # up to its suffix, without running into the next override
    rf"""([{{,]\s*(?:{FILE_KEYS})\s*:\s*+)(?!['"])((?:(?![,{{]\s*[\w.+]+\s*:).)+?\.(?:py|cu))(?=\s*[,}}])"""
)
MULTIRUN = ("-m", "--multirun")
CHDIR = "hydra.job.chdir"  # a habit of Hydra's users. Paths always count from where the command was typed.
LAUNCHER, SETTING = "hydra/launcher", "hydra.launcher."
BASIC, LOCAL, SLURM = "basic", "submitit_local", "submitit_slurm"
MOST_LEVELS, MOST_CHARACTERS = 16, 20_000  # of a value that Hydra parses


@dataclass(frozen=True)
class Command:
    overrides: tuple[str, ...]
    sweep: bool
    launcher: str | None  # None to run the jobs here, one after another
    settings: tuple[str, ...]  # overrides for the launcher


def parse(arguments: Sequence[str]) -> Command:
    sweep = any(argument in MULTIRUN for argument in arguments)
    pairs = dict(split(argument) for argument in arguments if argument not in MULTIRUN)  # the last wins
    overrides = tuple(override(key, value, sweep) for key, value in pairs.items() if not key.startswith("hydra"))
    settings = tuple(setting(key, value) for key, value in pairs.items() if key.startswith(SETTING))
    launcher = pairs.get(LAUNCHER, BASIC).lower()
    require_choice(LAUNCHER, launcher, (BASIC, LOCAL, SLURM))
    if launcher == BASIC and settings:
        raise UsageError(f"{settings[0]} sets up a launcher, and none is named. Add {LAUNCHER}={LOCAL} or {SLURM}.")
    if launcher != BASIC and not sweep:
        raise UsageError(f"{LAUNCHER}={launcher} launches the jobs of a sweep. Add -m.")
    return Command(overrides, sweep, launcher=None if launcher == BASIC else launcher, settings=settings)


def setting(key: str, value: str) -> str:
    """An entry of a mapping, such as Slurm's `additional_parameters`, is new to Hydra."""
    return f"++{key}={value}" if "." in key.removeprefix(SETTING) else f"{key}={value}"


def split(argument: str) -> tuple[str, str]:
    typed, equals, value = argument.partition("=")
    key = canonical(typed.lstrip("+"))
    if key.startswith("-") or not equals:
        example = f"{key.lstrip('-')}={value or 'VALUE'}" if key.lstrip("-") in KEYS else "impl=eager seq=128"
        raise UsageError(f"'{argument}' is not of the form key=value. Type it as in {example}, or see --help.")
    is_tunable = TUNABLE.fullmatch(key)
    if key.partition(".")[0] == "params" and not is_tunable:
        raise UsageError(f"{key} does not name a tunable. Type params.STAGE.NAME=VALUE, as in params.qkv.block_n=128.")
    if not (is_tunable or key in (*KEYS, CHDIR, LAUNCHER) or key.startswith(SETTING)):
        close = difflib.get_close_matches(key.lower().rpartition(".")[2], KEYS, n=1)
        close = [LAUNCHER] if key.lower().endswith("launcher") else close
        hint = f"Did you mean {close[0]}={value}?" if close else f"The keys are {', '.join(KEYS)}."
        raise UsageError(f"'{key}' is not a key. {hint}")
    if not value.strip():
        raise UsageError(f"{key}= has no value. Put one straight after the = sign, or leave the key out.")
    if key not in KEYS or KEYS[key].syntax not in ("text", "paths"):
        check_size(key, value)
    return key, value


def check_size(key: str, value: str) -> None:
    if len(value) > MOST_CHARACTERS:
        raise UsageError(f"{key}= has {len(value):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it.")
    levels = max(itertools.accumulate((character in "([{") - (character in ")]}") for character in value))
    if levels > MOST_LEVELS:
        raise UsageError(f"{key}= nests brackets {levels:,} deep, and the limit is {MOST_LEVELS}. See --help.")


def override(typed: str, value: str, sweep: bool) -> str:
    syntax = KEYS[typed].syntax if typed in KEYS else "hydra"
    key = identifier(typed)  # Hydra's keys cannot hold a +
    if syntax == "text":
        return f"{key}={','.join(map(quoted, value.split(',') if sweep and key == 'model' else [value]))}"
    if syntax == "paths":
        return f"{key}=[{','.join(map(quoted, listed(value)))}]"
    if key == "vs":
        value = FILE_IN_VS.sub(lambda match: match[1] + quoted(match[2]), value)
        return f"vs={value}" if value.startswith("[") else f"vs=[{value}]"
    if key == "impl" and is_path(value):
        raise UsageError(f"impl= takes a name. For a file that runs the whole block, type block={value}.")
    if syntax == "kernel":
        entries = [value] if os.path.lexists(value) else map(str.strip, value.split(","))
        return f"{key}={','.join(quoted(entry) if is_path(entry) else normalised(entry) for entry in entries)}"
    if syntax == "name":
        return f"{key}={','.join(map(normalised, value.split(',')))}"
    return f"++{key}={value}" if TUNABLE.fullmatch(key) else f"{key}={value}"


def normalised(name: str) -> str:
    name = name.strip().lower().removeprefix("torch.")
    return SPELLINGS.get(name, name)


def listed(paths: str) -> list[str]:
    """`a,b` and `[a,b]` are two paths, unless one has that very name."""
    if os.path.lexists(paths):
        return [paths]
    inner = paths[1:-1] if paths.startswith("[") and paths.endswith("]") else paths
    return [path for entry in inner.split(",") if (path := entry.strip().strip("'\""))]


def quoted(text: str) -> str:
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf would interpolate ${...}
    return QuotedString(literal, Quote.single).with_quotes()
