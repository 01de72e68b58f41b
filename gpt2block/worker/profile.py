"""Runs what passed under a profiler, and adds what that saw to the result."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2block.core.errors import UsageError
from gpt2block.profiling import timeline
from gpt2block.profiling.profilers import PROFILERS
from gpt2block.results.job import Job
from gpt2block.results.result import Result
from gpt2block.worker.messages import Request, Session
from gpt2block.worker.supervisor import TOOL_SECONDS, Supervisor, Tool

if TYPE_CHECKING:
    from gpt2block.profiling.target import Target

log = logging.getLogger(__name__)


@dataclass
class ProfileRequest(Request):
    """Its findings are a `Capture` for each variant."""

    folder: Path

    def targets(self, session: Session) -> list["Target"]:
        from gpt2block.profiling.target import block_targets

        return block_targets(self.job, session.device)

    def serve(self, session: Session) -> None:
        from gpt2block.profiling.target import record

        session.announce(f"Profiling with {self.job.profile}")
        targets = self.targets(session)
        for target in targets:
            session.report(target.capture)
        record(targets, self.job, self.folder)


def timed_part(job: Job, result: Result) -> Job:
    """With the variants that are worth profiling: those that passed, and have a time if the job takes any."""
    variants = (
        replace(variant, capturable=run.timing != "stream")
        for variant, run in zip(job.variants, result.runs, strict=True)
        if run.verdict == "pass" and (run.time or not job.timed)
    )
    return replace(job, variants=tuple(variants))


def profile(request: ProfileRequest, result: Result) -> tuple[Result, list[str]]:
    """Gives the faults too. After any, the result keeps its times and the folder keeps what the profiler wrote."""
    job, folder = request.job, request.folder
    profiler = PROFILERS[job.profile]
    if not job.variants:
        return result, ["Nothing passed, so there is nothing to profile."]
    runs = {run.name: run for run in result.runs}
    faults = []
    start = time.monotonic()
    limit = TOOL_SECONDS + job.timeout * len(job.variants)
    try:
        prefix = profiler.prefix(folder) if profiler.prefix else ()
        ended = Supervisor(request).run_under(Tool(job.profile, prefix, limit))
        log.info("Reading the profile")
        if ended.status:
            faults.append(f"The run under profile={job.profile} did not finish. {ended}")
        elif job.profile == "tiles" and not any(capture.tiles for capture in request.findings):
            faults.append(f"Nothing ran as a megakernel, so there are no tiles to show. {timeline.ADVICE}")
        found_for = profiler.read(folder, ended, limit)
        for capture in request.findings:
            try:
                runs[capture.name] = replace(runs[capture.name], **found_for(capture))
            except UsageError as error:
                faults.append(str(error))
    except UsageError as error:
        faults.append(str(error))
    seconds = {**result.seconds, "Profiling": time.monotonic() - start}
    return replace(result, runs=tuple(runs.values()), seconds=seconds), faults
