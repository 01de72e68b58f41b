"""Rewrites what people type into overrides that Hydra reads as they were meant."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from hydra.core.override_parser.types import Quote, QuotedString

from gpt2block.cli.groups import GROUPS
from gpt2block.cli.schema import Config
from gpt2block.contract import STAGES
from gpt2block.job import Refusal

KEYS = tuple(field.name for field in fields(Config))
NAMES = (*GROUPS, *STAGES, "launch", "dtype", "matmul")  # their values are names from a list, in any case
PATHS = ("model", "out")
SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
TUNABLE = re.compile(r"params\.\w+\.\w+", re.ASCII)
CHDIR = "hydra.job.chdir"  # a habit of Hydra's users. Paths always count from where the command was typed.


@dataclass(frozen=True)
class Command:
    overrides: tuple[str, ...]
    sweep: bool


def parse(arguments: Sequence[str]) -> Command:
    sweep = any(argument in ("-m", "--multirun") for argument in arguments)
    pairs = dict(split(argument) for argument in arguments if argument not in ("-m", "--multirun"))  # the last wins
    return Command(tuple(override(key, value, sweep) for key, value in pairs.items() if key != CHDIR), sweep)


def split(argument: str) -> tuple[str, str]:
    typed, equals, value = argument.partition("=")
    key = typed.lstrip("+")
    if key.startswith("-") or not equals:
        example = f"{key.lstrip('-')}={value or 'VALUE'}" if key.lstrip("-") in KEYS else "impl=eager seq=128"
        raise Refusal(f"'{argument}' is not of the form key=value. Type it as in {example}, or see --help.")
    if key.partition(".")[0] == "params":
        if not TUNABLE.fullmatch(key):
            raise Refusal(f"{key} does not name a tunable. Type params.STAGE.NAME=VALUE, as in params.qkv.block_n=128.")
    elif key not in (*KEYS, CHDIR):
        close = difflib.get_close_matches(key.lower().rpartition(".")[2], KEYS, n=1)
        hint = f"Did you mean {close[0]}={value}?" if close else f"The keys are {', '.join(KEYS)}."
        raise Refusal(f"'{key}' is not a key. {hint}")
    if not value.strip():
        raise Refusal(f"{key}= has no value. Put one straight after the = sign, or leave the key out.")
    return key, value


def override(key: str, value: str, sweep: bool) -> str:
    if key in PATHS:
        return f"{key}={','.join(map(quoted, value.split(',') if sweep and key == 'model' else [value]))}"
    if key == "vs":
        return f"vs={value}" if value.startswith("[") else f"vs=[{value}]"
    if key in NAMES:
        names = (name.strip().lower().removeprefix("torch.") for name in value.split(","))
        return f"{key}={','.join(SPELLINGS.get(name, name) for name in names)}"
    return f"++{key}={value}" if TUNABLE.fullmatch(key) else f"{key}={value}"


def quoted(text: str) -> str:
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf would interpolate ${...}
    return QuotedString(literal, Quote.single).with_quotes()
