"""Has Hydra expand a command into one config per job, and puts its errors in our words."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast, get_args, get_type_hints

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import RangeSweep
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gpt2block.cli import schema, tuned
from gpt2block.cli.arguments import Command
from gpt2block.core.errors import UsageError, require_choice
from gpt2block.core.fusions import canonical, identifier
from gpt2block.tasks import TASKS, tune
from gpt2block.tasks.common.task import PACKAGE, Config, Task
from gpt2block.tasks.common.variants import VS_EXAMPLE

KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
MOST_JOBS = 1000
TUNE, TUNABLE = "task=tune", "++params."


class Point(NamedTuple):
    config: Config
    swept: dict[str, str]  # its value of each key that has several

    @property
    def task(self) -> Task[Any, Any]:
        return TASKS[self.config.task.name]


def points(command: Command) -> list[Point]:
    """In a tuning, a tunable's several values belong to one job."""
    schema.register()
    typed = tuned.expanded(command.overrides)
    axes = [choices(override, command.sweep, tunes=TUNE in typed) for override in typed]
    tried = [axis for axis in axes if TUNE in typed and len(axis) > 1 and axis[0].startswith(TUNABLE)]
    axes = [axis[:1] if axis in tried else axis for axis in axes]
    if (jobs := math.prod(map(len, axes))) > MOST_JOBS:
        raise too_many(f"This sweep has {jobs:,} jobs")
    with hydra.initialize_config_module(PACKAGE, version_base="1.3"):
        return [Point(with_grid(compose(list(job)), tried), swept(job, axes)) for job in itertools.product(*axes)]


def with_grid(config: Config, axes: Sequence[Sequence[str]]) -> Config:
    if not axes:
        return config
    parser, grid = OverridesParser.create(), {}
    for axis in axes:
        _, stage, name = axis[0].partition("=")[0].split(".")
        grid[stage, name] = [parser.parse_override(override).value() for override in axis]
    return replace(config, task=tune.GridOption(config.task.name, config.task.summary, grid=grid))


def as_typed(override: str) -> str:
    key, equals, value = override.lstrip("+").partition("=")
    return canonical(key) + equals + value


def swept(overrides: Sequence[str], axes: Sequence[Sequence[str]]) -> dict[str, str]:
    pairs = (override.partition("=") for override, axis in zip(overrides, axes, strict=True) if len(axis) > 1)
    return {canonical(key.lstrip("+")): value.strip("'") for key, _, value in pairs}


def choices(override: str, sweep: bool, tunes: bool) -> list[str]:
    """The overrides that one argument stands for: several, if it sweeps."""
    key = override.partition("=")[0]
    in_grid = tunes and key.startswith(TUNABLE)
    try:
        parsed = OverridesParser.create().parse_override(override)
        several = parsed.value()
        if isinstance(several, RangeSweep) and list(itertools.islice(several.range(), MOST_JOBS, MOST_JOBS + 1)):
            refusal = tune.too_many if in_grid else too_many
            raise refusal(f"{as_typed(override)} has more than {MOST_JOBS:,} values")
        values = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else None
    except UsageError:
        raise
    except (HydraException, ValueError, ArithmeticError) as error:  # a step of 0, or a number of thousands of digits
        raise unreadable(override) from error
    if values is not None and not sweep and not in_grid:
        raise UsageError(f"{as_typed(override)} has several values. Add -m to run each of them, or give one.")
    if values == []:
        raise unreadable(override)
    overrides = [override] if values is None else [f"{key}={value}" for value in values]
    if key in schema.options():
        for choice in overrides:
            require_choice(key, choice.partition("=")[2], sorted(schema.options()[key]))
    return overrides


def compose(overrides: list[str]) -> Config:
    try:
        return cast(Config, OmegaConf.to_object(hydra.compose("config", overrides)))
    except (HydraException, OmegaConfBaseException, OverflowError) as error:  # too many digits for a float
        if not overrides:
            raise
        compose(overrides[:-1])  # refuses an earlier override, if the fault lies there
        raise unreadable(overrides[-1]) from error


def too_many(found: str) -> UsageError:
    return UsageError(f"{found}, and a sweep's limit is {MOST_JOBS:,} jobs. Give fewer values, or split it.")


def unreadable(override: str) -> UsageError:
    key, _, value = as_typed(override).partition("=")
    if key == "vs":
        return UsageError(f"vs={value} cannot be read. Type it as in {VS_EXAMPLE}.")
    annotation = get_type_hints(schema.Schema).get(identifier(key))
    kind = next((text for type_, text in KINDS.items() if type_ in (annotation, *get_args(annotation))), "a plain name")
    return UsageError(f"{key}={value} cannot be read. Give {kind}, or see --help.")
