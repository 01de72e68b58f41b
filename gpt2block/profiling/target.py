"""What a profiler watches in the worker. Everything is built and warmed up before the capture starts."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gpt2block.core import nvtx
from gpt2block.core.family import STEPS, HFBlock
from gpt2block.core.spec import OpenRange, Span, TileRun, chain, narrowest
from gpt2block.models.blocks import duplicate
from gpt2block.models.from_hf import build_block
from gpt2block.profiling import perfetto
from gpt2block.profiling.capture import BY_STAGE, STEADY, Capture, label
from gpt2block.results.job import Case, Job, Variant
from gpt2block.timing.calls import CallBatch, block_call, copies, method_of, needs_flush, repacking
from gpt2block.timing.timers import GraphTimer, HostTimer
from gpt2block.verify.trials import Trial, prepare

BATCHES = 5
TENSOR_ROWS = 64  # a GEMM with fewer rows is bound by reading its other operand
RANGES: dict[str, OpenRange] = {
    "torch": torch.profiler.record_function,
    "ncu": torch.cuda.nvtx.range,  # NVTX with plain strings, which ncu's export spells out
}
PRIVATE = ("traceName", "host_name")  # entries of PyTorch's trace that name a path and the machine


@dataclass(frozen=True)
class Target:
    capture: Capture
    by_stage: HostTimer
    steady: HostTimer | None  # None for ncu, which replays each kernel by itself


def block_targets(job: Job, device: torch.device) -> list[Target]:
    trial = prepare(job, device).activations
    sources = [duplicate(trial.source) for _ in range(1 if job.profile == "ncu" else copies(job, STEPS))]
    return [warm_up(variant, sources, trial, job) for variant in job.variants]


def warm_up(variant: Variant, sources: Sequence[HFBlock], trial: Trial, job: Job) -> Target:
    profiled = {"open_range": RANGES.get(job.profile), "trace_tiles": job.profile == "tiles"}
    blocks = [build_block(source, variant, job.case.matmul, **job.case.settings, **profiled) for source in sources]
    spans = blocks[0].plan.spans
    method = method_of(job, variant)
    once = chain([span.run for span in attributable(spans, masked=bool(trial.cached or trial.starts))])
    once = repacking(blocks[0], once) if job.case.repack else once
    form = job.case.cache_of(variant)
    by_stage = CallBatch([once], STEPS, trial, cache_format=form).timer(HostTimer)
    calls = [block_call(block, job.case) for block in blocks]
    # Inputs cannot be drawn inside the traced range. So plain calls, which could remember them, make one long batch.
    kind, batches, repeats = (GraphTimer, BATCHES, 1) if method == "graph" else (HostTimer, 1, BATCHES)
    steady = None
    if job.profile != "ncu":
        steady = CallBatch(calls, STEPS, trial, repeats, needs_flush(job, STEPS, len(calls)), form).timer(kind)
    tiles: list[TileRun] = []
    if steady and (take := spans[0].tiles):
        take()  # those of the warm-up
        steady.run()
        tiles = take()
    stages = {name: own for span in (*spans, *narrowest(spans)) for name, own in span.kernel_stages.items()}
    capture = Capture(
        variant.name,
        method,
        batches,
        len(calls) * repeats,
        kernel_stages=stages,
        tiles=tuple(tiles),
        tensor_stages=tensor_stages(job.case),
    )
    return Target(capture, by_stage, steady)


def tensor_stages(case: Case) -> tuple[str, ...]:
    rows = dict.fromkeys(("qkv", "proj", "mlp"), case.batch * case.seq) | {"attention": case.seq}
    return tuple(stage for stage, count in rows.items() if count >= TENSOR_ROWS and case.matmul != "fp32")


def attributable(spans: Sequence[Span], masked: bool) -> list[Span]:
    """The spans themselves where their kernels' names tell the stages, and otherwise their parts.

    No span lists the kernels that write a cache, or that attend under padding.
    """
    return [part for span in spans for part in ((span,) if span.kernel_stages and not masked else narrowest([span]))]


def record(targets: Sequence[Target], job: Job, folder: Path) -> None:
    if job.profile == "tiles":  # the kernels have kept their own record
        return
    open_range = RANGES.get(job.profile) or nvtx.if_listening() or contextlib.nullcontext

    def run(timer: HostTimer | None, batches: int = 1) -> None:
        if timer:
            for _ in range(batches):
                timer.run()
            timer.wait()

    def renew(timer: HostTimer | None) -> None:
        if timer:
            timer.renew()
            timer.wait()

    for target in targets:
        renew(target.by_stage)
        renew(target.steady)
    with torch_trace(job, folder) if job.profile == "torch" else torch.cuda.profiler.profile():
        for target in targets:
            with open_range(label(target.capture.name)):
                run(target.steady)  # a profiler is slow over the first replay that it sees
                renew(target.steady)
                with open_range(BY_STAGE):
                    run(target.by_stage)
                with open_range(STEADY):
                    run(target.steady, target.capture.batches)


@contextlib.contextmanager
def torch_trace(job: Job, folder: Path) -> Iterator[None]:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if job.device else [kinds.CPU]) as profiler:
        yield
    file = folder / perfetto.REPORT
    profiler.export_chrome_trace(str(file))
    trace = json.loads(file.read_bytes())
    file.write_text(json.dumps({key: value for key, value in trace.items() if key not in PRIVATE}), encoding="utf-8")
