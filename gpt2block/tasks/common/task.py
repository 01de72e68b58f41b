"""What a task declares, and what it gives back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from gpt2block.report.terminal.console import Terminal
from gpt2block.results import folders
from gpt2block.results.result import Result
from gpt2block.tasks.common.config import Config, Key, keys_of

TaskConfig = TypeVar("TaskConfig", bound=Config)
Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Outcome:
    status: int
    result: Result | None = None  # for a sweep's table, and for a report
    written: tuple[Path, ...] = ()
    faults: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Task(Generic[TaskConfig, Prepared]):
    summary: str
    config: type[TaskConfig]  # the fields that it adds to `Config` are the task's own keys
    prepare: Callable[[TaskConfig, str], Prepared]  # with the program's name. Checks all it can, and writes nothing
    run: Callable[[Prepared, Path, Terminal], Outcome]  # prints its tables
    folder: Callable[[str | None, int, bool], AbstractContextManager[list[Path]]] = folders.claimed  # from `out`

    takes: tuple[str, ...] = ()  # keys and settings that are refused by every task that does not list them
    refuses: tuple[str, ...] = ()  # shared keys that it would have to ignore
    implied: tuple[str, ...] = ()  # settings of those that hold anyway
    because: str = ""  # why it refuses them, as in "keeps to the challenge's rules"
    sweeps: bool = False
    launches: bool = False  # it prepares a `Job`, which a launcher can run elsewhere
    examples: Mapping[str, str] = field(default_factory=dict)  # arguments, and what they do

    @property
    def own_keys(self) -> dict[str, Key]:
        return {name: key for name, key in keys_of(self.config).items() if name not in keys_of(Config)}


def shared_keys_but(*kept: str) -> tuple[str, ...]:
    return tuple(name for name in keys_of(Config) if name not in ("task", "gpu", "seed", "timeout", "out", *kept))
