"""One job from the device's lock to its files. The same steps run here and under a launcher."""

from collections.abc import Callable
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.results import folders
from gpt2block.results.job import Job
from gpt2block.results.result import COULD_NOT_RUN, Result
from gpt2block.tasks.common.task import Outcome
from gpt2block.worker import lock
from gpt2block.worker.benchmark import run_job
from gpt2block.worker.profile import ProfileRequest, profile, timed_part
from gpt2block.worker.sanitizer import sanitize


def execute(job: Job, folder: Path) -> Outcome:
    with lock.holding(job.device):
        try:
            result = run_job(job)
        except UsageError as error:
            return Outcome(COULD_NOT_RUN, faults=(str(error),))
        return published(job, sanitize(job, result) if job.sanitize else result, folder)


def published(
    job: Job, result: Result, folder: Path, request: Callable[[Job, Path], ProfileRequest] = ProfileRequest
) -> Outcome:
    """The result is written before any profiler starts, and again with what that saw."""
    file = folders.publish(folder, result.to_json())
    if job.profile == "none":
        return Outcome(result.exit_status, result, (file,))
    profiled = profile(request(timed_part(job, result), folder), result)
    folders.publish(folder, profiled.result.to_json())
    status = result.exit_status or (COULD_NOT_RUN if profiled.faults else 0)
    return Outcome(status, profiled.result, (file, profiled.report) if profiled.report else (file,), profiled.faults)
