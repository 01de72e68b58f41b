"""One job from the device's lock to its files. The same steps run here and under a launcher."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from gpt2block import lock
from gpt2block.cli import folders
from gpt2block.job import Job, Refusal
from gpt2block.result import Result, to_json
from gpt2block.worker.supervise import run_job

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
    """The result is written before any profiler starts, and again with what that saw."""
    with lock.exclusive(job.card.uuid, job.card.name) if job.card else contextlib.nullcontext():
        try:
            result = run_job(job)
        except Refusal as error:
            return Outcome(None, faults=(str(error),))
        if job.sanitize:
            from gpt2block.worker.sanitizer import sanitize

            result = sanitize(result)
        file = folders.publish(folder, to_json(result))
        if job.profile == "none":
            return Outcome(result, (file,))
        from gpt2block.profiling.capture import profile

        profiled = profile(result, folder)
    folders.publish(folder, to_json(profiled.result))
    return Outcome(profiled.result, (file, profiled.report) if profiled.report else (file,), profiled.faults)
