"""One job from the device's lock to its files. The same steps run here and under a launcher."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2block import lock
from gpt2block.cli import folders
from gpt2block.job import Card, Job, Refusal
from gpt2block.result import Result, to_json
from gpt2block.worker.supervise import run_job

if TYPE_CHECKING:
    from gpt2block.profiling.capture import Profiled

COULD_NOT_RUN = 2


@dataclass(frozen=True)
class Outcome:
    result: Result | None  # None if the job could not run at all
    written: tuple[Path, ...] = ()
    faults: tuple[str, ...] = ()

    @property
    def exit_status(self) -> int:
        return (self.result.exit_status if self.result else 0) or COULD_NOT_RUN * bool(self.faults)


def execute(job: Job, folder: Path) -> Outcome:
    def profile(result: Result, folder: Path) -> "Profiled":
        from gpt2block.profiling import capture

        return capture.profile(result, folder)

    with holding(job.card):
        try:
            result = run_job(job)
        except Refusal as error:
            return Outcome(None, faults=(str(error),))
        if job.sanitize:
            from gpt2block.worker.sanitizer import sanitize

            result = sanitize(result)
        return published(result, folder, profile)


def holding(card: Card | None) -> contextlib.AbstractContextManager[object]:
    return lock.exclusive(card.uuid, card.name) if card else contextlib.nullcontext()


def published(result: Result, folder: Path, profile: Callable[[Result, Path], "Profiled"]) -> Outcome:
    """The result is written before any profiler starts, and again with what that saw."""
    file = folders.publish(folder, to_json(result))
    if result.job.profile == "none":
        return Outcome(result, (file,))
    profiled = profile(result, folder)
    folders.publish(folder, to_json(profiled.result))
    return Outcome(profiled.result, (file, profiled.report) if profiled.report else (file,), profiled.faults)
