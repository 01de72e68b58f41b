"""Runs each variant under compute-sanitizer's memcheck, in a process of its own so that a report has one owner."""

import re
import time
from dataclasses import dataclass, replace

from gpt2block.native import tools
from gpt2block.results.job import Job, Variant
from gpt2block.results.result import Result
from gpt2block.results.run import Run
from gpt2block.user_kernels.files import shortened
from gpt2block.worker.messages import Request, Session
from gpt2block.worker.supervisor import TOOL_SECONDS, Supervisor, Tool

TOOL = "compute-sanitizer"
OPTIONS = (
    "--tool=memcheck",
    "--padding=256",  # or an overrun could land in the next allocation
    "--report-api-errors=no",  # libraries provoke some on purpose
    "--show-backtrace=device",
    "--print-limit=1",
    "--error-exitcode=1",
)
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # the tool only knows the bounds of what cudaMalloc returned
PREFIX = "========="
SHAPES = ((3, 1), (2, 131))  # besides the case's own


@dataclass
class SanitizeRequest(Request):
    def serve(self, session: Session) -> None:
        """Only calls the block. A reference would be slow under the tool."""
        import torch

        from gpt2block.core.kv_cache import find_cache
        from gpt2block.core.precision import torch_dtype
        from gpt2block.models.blocks import random_block, random_input
        from gpt2block.models.from_hf import build_block

        (variant,) = self.job.variants
        case, model = self.job.case, self.job.model
        session.announce(f"Running {variant.name} under {TOOL}")
        generator = torch.Generator(session.device).manual_seed(self.job.seed)
        dtype = torch_dtype(case.dtype)
        source = random_block(model, generator, output_gain=1).to(dtype)
        block = build_block(source, variant, case.matmul, causal=case.causal)
        for batch, seq in ((case.batch, case.seq), *SHAPES):
            x = random_input(model, batch, seq, generator).to(dtype)
            cache = find_cache(case.cache).allocate(x, batch, case.context + seq, model.hparams)
            cache.past.fill_(case.context)  # so the new tokens fill it to its last position
            (block(x, **cache.arguments()) if case.context else block(x)).cpu()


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
        tool = Tool(TOOL, [tools.find(TOOL), *OPTIONS], limit=TOOL_SECONDS + job.timeout, environment=UNCACHED)
        ended = Supervisor(SanitizeRequest(replace(job, variants=(variant,)))).run_under(tool)
    except tools.ToolError as error:
        trouble = str(error)
    else:
        if not ended.status:
            return replace(run, sanitized=True)
        if report := first_report(ended.output):
            reason = " ".join(filter(None, [run.reason, f"{TOOL} reports:\n  {report}"]))
            verdict = "fail" if run.verdict == "pass" else run.verdict
            return replace(run, verdict=verdict, reason=shortened(reason, variant.files.values()), sanitized=True)
        trouble = str(ended)
    if run.verdict != "pass":
        return run
    reason = f"Its results are right, but the run under {TOOL} did not finish. {trouble}"
    return replace(run, verdict="error", reason=shortened(reason, variant.files.values()))


def first_report(output: str) -> str | None:
    """The first paragraph of the tool's that blames a thread of a kernel."""
    lines = (line.removeprefix(PREFIX).strip() for line in output.splitlines() if line.startswith(PREFIX))
    text = "\n".join(line for line in lines if line != TOOL.upper())
    report = next((part for part in text.split("\n\n") if re.search(r"^by thread", part, re.MULTILINE)), None)
    return report and report.strip().replace("\n", "\n  ")
