"""Runs each contender under compute-sanitizer's memcheck, in a process of its own so that a report has one owner."""

import logging
import os
import pickle
import re
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from gpt2block.job import Contender, Job, Refusal
from gpt2block.own.files import shortened
from gpt2block.profiling import tools
from gpt2block.profiling.script import ProfileError
from gpt2block.result import Result, Run
from gpt2block.worker.main import import_libraries
from gpt2block.worker.process import environment, python

log = logging.getLogger(__name__)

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
OVERHEAD_SECONDS = 120
SHAPES = ((3, 1), (2, 131))  # besides the case's own


def find() -> Path:
    homes = [Path(home) for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    for candidate in (TOOL, *(str(home / "bin" / TOOL) for home in homes)):
        if found := shutil.which(candidate):
            return Path(found)
    raise Refusal(
        f"sanitize=true needs {TOOL}, and there is none on PATH or in CUDA_HOME. It comes with the CUDA toolkit."
    )


def sanitize(result: Result) -> Result:
    start = time.monotonic()
    runs = tuple(
        run if run.verdict == "unsupported" else examined(run, contender, result.job)
        for run, contender in zip(result.runs, result.job.contenders, strict=True)
    )
    return replace(result, runs=runs, seconds={**result.seconds, "Sanitizing": time.monotonic() - start})


def examined(run: Run, contender: Contender, job: Job) -> Run:
    """A report adds the line at fault to a wrong result or a crash. A pass stands only if the tool ran to the end."""
    log.info("Running %s under %s", run.name, TOOL)
    try:
        outcome = record(replace(job, contenders=(contender,)))
    except ProfileError as error:
        report, trouble = None, str(error)
    else:
        if not outcome.status:
            return replace(run, sanitized=True)
        report, trouble = first_report(outcome.output), str(outcome)
    if report:
        reason = " ".join(filter(None, [run.reason, f"{TOOL} reports:\n  {report}"]))
        verdict = "fail" if run.verdict == "pass" else run.verdict
        return replace(run, verdict=verdict, reason=shortened(reason, contender.files.values()), sanitized=True)
    if run.verdict != "pass":
        return run
    reason = f"Its results are right, but the run under {TOOL} did not finish. {trouble}"
    return replace(run, verdict="error", reason=shortened(reason, contender.files.values()))


def record(job: Job) -> tools.Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        (order := Path(scratch) / "job.pickle").write_bytes(pickle.dumps(job))
        command = [str(find()), *OPTIONS, *python(__name__, "watched", order)]
        return tools.execute(command, OVERHEAD_SECONDS + job.timeout, environment(job) | UNCACHED)


def first_report(output: str) -> str | None:
    """The first paragraph of the tool's that blames a thread of a kernel."""
    lines = (line.removeprefix(PREFIX).strip() for line in output.splitlines() if line.startswith(PREFIX))
    text = "\n".join(line for line in lines if line != TOOL.upper())
    report = next((part for part in text.split("\n\n") if re.search(r"^by thread", part, re.MULTILINE)), None)
    return report and report.strip().replace("\n", "\n  ")


def watched(order: str) -> None:
    """The entry point of the watched process. It computes no reference, which would be slow there."""
    job: Job = pickle.loads(Path(order).read_bytes())
    import_libraries(lambda message: None)
    import torch

    from gpt2block.contract import torch_dtype
    from gpt2block.models.blocks import random_block, random_input
    from gpt2block.verdict.bench import build
    from gpt2block.worker.contest import open_device

    generator, dtype = torch.Generator(open_device(job)).manual_seed(job.seed), torch_dtype(job.case.dtype)
    with torch.no_grad():
        block = build(job.contenders[0], random_block(job.model, generator, output_gain=1).to(dtype), job.case)
        for batch, seq in ((job.case.batch, job.case.seq), *SHAPES):
            x, cache = random_input(job.model, batch, seq, generator).to(dtype), {}
            if context := job.case.context:  # which the new tokens fill to its last position
                heads = job.model.architecture.n_head
                kv = tuple(x.new_zeros(batch, heads, context + seq, x.shape[2] // heads) for _ in range(2))
                cache = {"kv": kv, "past": x.new_full((batch,), context, dtype=torch.int32)}
            block(x, **cache).cpu()
