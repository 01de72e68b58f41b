"""Runs a job's variants again under a profiler or compute-sanitizer, and adds what that saw to the result."""

import logging
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2block.core.errors import UsageError
from gpt2block.native import tools
from gpt2block.profiling.capture import NO_TILES
from gpt2block.profiling.profilers import PROFILERS
from gpt2block.results.job import Job, Variant
from gpt2block.results.padding import spread
from gpt2block.results.result import Result
from gpt2block.results.run import Run
from gpt2block.user_kernels.files import shortened
from gpt2block.worker.messages import Request, Session
from gpt2block.worker.supervisor import TOOL_SECONDS, Supervisor, Tool

if TYPE_CHECKING:
    from gpt2block.profiling.target import Target

log = logging.getLogger(__name__)


SANITIZER = "compute-sanitizer"
MEMCHECK = (
    "--tool=memcheck",
    "--padding=256",  # or an overrun could land in the next allocation
    "--report-api-errors=no",  # libraries provoke some on purpose
    "--show-backtrace=device",
    "--print-limit=1",
    "--error-exitcode=1",
)
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # the tool only knows the bounds of what cudaMalloc returned
REPORT_LINE = "========="
SHAPES = ((3, 1), (2, 131))  # besides the case's own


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
            faults.append(f"Nothing ran as a megakernel, so there are no tiles to show. {NO_TILES}")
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


@dataclass
class SanitizeRequest(Request):
    def serve(self, session: Session) -> None:
        """Only calls the block. A reference would be slow under the tool."""
        import torch

        from gpt2block.core.kv_cache import allocate_cache
        from gpt2block.core.precision import torch_dtype
        from gpt2block.models.blocks import random_block, random_input
        from gpt2block.models.from_hf import build_block

        (variant,) = self.job.variants
        case, model = self.job.case, self.job.model
        session.announce(f"Running {variant.name} under {SANITIZER}")
        generator = torch.Generator(session.device).manual_seed(self.job.seed)
        dtype = torch_dtype(case.dtype)
        source = random_block(model, generator, output_gain=1).to(dtype)
        block = build_block(source, variant, case.matmul, **case.settings)
        for batch, seq in ((case.batch, case.seq), *SHAPES):
            x = random_input(model, batch, seq, generator).to(dtype)
            cache = allocate_cache(case.cache_format, x, batch, case.context + seq, model.hparams)
            cache.past.fill_(case.context)  # so the new tokens fill it to its last position
            arguments = cache.arguments() if case.context else {}
            if starts := spread(case.padding, batch, case.context + seq):
                arguments["start"] = torch.tensor(starts, dtype=torch.int32, device=x.device)
            block(x, **arguments).cpu()


def sanitize(job: Job, result: Result) -> Result:
    start = time.monotonic()
    runs = tuple(
        run if run.verdict == "unsupported" else sanitized(run, variant, job)
        for run, variant in zip(result.runs, job.variants, strict=True)
    )
    return replace(result, runs=runs, seconds={**result.seconds, "Sanitizing": time.monotonic() - start})


def sanitized(run: Run, variant: Variant, job: Job) -> Run:
    """A report adds the line at fault to a wrong result or a crash. A pass stands only if the tool ran to the end."""
    try:
        prefix: list[str | Path] = [tools.find(SANITIZER), *MEMCHECK]
        tool = Tool(SANITIZER, prefix, limit=TOOL_SECONDS + job.timeout, environment=UNCACHED)
        ended = Supervisor(SanitizeRequest(replace(job, variants=(variant,)))).run_under(tool)
    except tools.ToolError as error:
        trouble = str(error)
    else:
        if not ended.status:
            return replace(run, sanitized=True)
        if report := first_report(ended.output):
            reason = " ".join(filter(None, [run.reason, f"{SANITIZER} reports:\n  {report}"]))
            verdict = "fail" if run.verdict == "pass" else run.verdict
            return replace(run, verdict=verdict, reason=shortened(reason, variant.files.values()), sanitized=True)
        trouble = str(ended)
    if run.verdict != "pass":
        return run
    reason = f"Its results are right, but the run under {SANITIZER} did not finish. {trouble}"
    return replace(run, verdict="error", reason=shortened(reason, variant.files.values()))


def first_report(output: str) -> str | None:
    """The first paragraph of the tool's that blames a thread of a kernel."""
    lines = (line.removeprefix(REPORT_LINE).strip() for line in output.splitlines() if line.startswith(REPORT_LINE))
    text = "\n".join(line for line in lines if line != SANITIZER.upper())
    report = next((part for part in text.split("\n\n") if re.search(r"^by thread", part, re.MULTILINE)), None)
    return report and report.strip().replace("\n", "\n  ")
