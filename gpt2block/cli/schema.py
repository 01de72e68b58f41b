"""Hydra's schema and groups, from the tables of tasks, profilers and implementations. Checks which task takes a key."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore

from gpt2block.core.errors import UsageError
from gpt2block.core.fusions import canonical
from gpt2block.profiling.profilers import PROFILERS
from gpt2block.report.format import spelled
from gpt2block.tasks import TASKS
from gpt2block.tasks.common.task import Config, Gpu, Option, Workload, group_options, impl_options, keys_of, value_of
from gpt2block.tasks.common.variants import candidate_of, flatten

LARGEST = 2**31 - 1
# Where that is less, since each costs time and no memory check would refuse it.
MOST = {"seeds": 1000, "page_size": 2**16}
AS_IF_UNSET = ("model=auto", "profile=none", "workload=prefill", "context=0", "page_size=0")

# A composed config is every task's at once.
Schema = make_dataclass("Schema", [], bases=tuple(task.config for task in TASKS.values() if task.config is not Config))
Schema.__module__ = __name__  # for a launcher's pickles
KEYS = keys_of(Schema)


@functools.cache
def options() -> dict[str, Mapping[str, Any]]:
    """Each group's, by name."""
    summaries = {"none": "no profiler"} | {name: profiler.summary for name, profiler in PROFILERS.items()}
    return {
        "task": {name: Option(name, task.summary) for name, task in TASKS.items()},
        "profile": {name: Option(name, summary) for name, summary in summaries.items()},
        "impl": impl_options(),
        "gpu": group_options("gpu", Gpu),
        "workload": group_options("workload", Workload),
    }


def register() -> None:
    store = ConfigStore.instance()
    store.store("schema", Schema)
    for group in ("task", "profile", "impl"):
        for name, option in options()[group].items():
            store.store(name, option, group=group)


def check(config: Config) -> None:
    """What is wrong on any machine."""
    for name, key in KEYS.items():
        value = value_of(config, name)
        most = MOST.get(name, LARGEST)
        if key.least is not None and isinstance(value, int) and not key.least <= value <= most:
            raise UsageError(f"{name}={value} is out of range. Give a whole number from {key.least} to {most}.")
    if isinstance(config.layer, str) and config.layer != "all":
        raise UsageError(f"layer={config.layer} cannot be read. Give a whole number, or all with task=verify.")
    if not 0 < config.timeout < math.inf:
        raise UsageError(f"timeout={config.timeout:g} is out of range. Give seconds above 0, as in timeout=120.")
    if not 0 <= config.padding <= 1:
        raise UsageError(f"padding={config.padding} is out of range. Give a share from 0 to 1, as in padding=0.25.")
    check_task_keys(config)
    candidate_of(config, default_impl="")


def check_task_keys(config: Config) -> None:
    chosen = config.task.name
    unwanted = []
    for name, setting in settings_of(config):
        takers = [task for task, its in TASKS.items() if {name, setting} & {*its.own_keys, *its.takes}]
        if takers and chosen not in takers:
            owners = f"{setting} belongs to task={' or task='.join(takers)}"
            raise UsageError(f"{owners}, and this is task={chosen}. Type task={takers[0]}, or leave it out.")
        if name in TASKS[chosen].refuses and setting not in TASKS[chosen].implied:
            unwanted.append(setting)
    if given := ", ".join(unwanted):
        raise UsageError(f"task={chosen} {TASKS[chosen].because}, and has no use for {given}. Leave that out.")


def settings_of(config: Config) -> Iterator[tuple[str, str]]:
    """The keys that were set, each with its `key=value` as it would be typed."""
    defaults = Schema()
    changed = {name: value for name in KEYS if (value := value_of(config, name)) != value_of(defaults, name)}
    for path, value in flatten(changed).items():
        typed = ",".join(map(str, value)) if isinstance(value, list) else spelled(getattr(value, "name", value))
        if (setting := f"{canonical(path)}={typed}") not in AS_IF_UNSET:
            yield path.partition(".")[0], setting
