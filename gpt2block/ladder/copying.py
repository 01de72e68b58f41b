"""Times a copy of a LayerNorm's input, as a stage is timed. It is no LayerNorm, so no job would let it race."""

import json
import subprocess
import time

from gpt2block import lock
from gpt2block.contract import torch_dtype
from gpt2block.job import Job, Refusal
from gpt2block.result import Time
from gpt2block.timing.estimate import estimate
from gpt2block.worker.process import environment, python

IMPORT_SECONDS = 120


def time_copy(job: Job) -> Time:
    """In a process of its own, since the caller never touches CUDA. Raises Refusal if that fails."""
    assert job.card
    shape = job.case.batch, job.case.seq, job.model.architecture.n_embd
    command = python(__name__, "main", json.dumps([shape, job.case.dtype, job.card.ordinal]))
    limit = IMPORT_SECONDS + job.timeout
    try:
        with lock.exclusive(job.card.uuid, job.card.name):
            done = subprocess.run(command, env=environment(job), capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise Refusal(f"Timing a copy gave no answer in {limit:g} s. If it is just slow, raise timeout=.") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"Its exit status was {done.returncode}."
        raise Refusal(f"A copy could not be timed, so the rungs stand alone. {cause}")
    timings = [estimate(samples) for samples in json.loads(done.stdout.splitlines()[-1])]
    return min(timings, key=lambda timing: timing.median_us)


def main(request: str) -> None:
    """Prints the samples of the driver's copy and of a kernel's. Which is faster depends on the size."""
    import torch

    from gpt2block.timing.laps import GraphLap
    from gpt2block.timing.race import LAYERS, SHORT_SPAN_CALLS, SHORT_SPAN_TOKENS, SPANS

    shape, dtype, ordinal = json.loads(request)
    torch.cuda.set_device(ordinal)
    x = torch.randn(shape, dtype=torch_dtype(dtype), device="cuda")
    calls = SHORT_SPAN_CALLS if shape[0] * shape[1] <= SHORT_SPAN_TOKENS else LAYERS
    laps = [
        GraphLap([lambda value, residual, _: (value.clone(), residual)] * calls, x, x),
        GraphLap([lambda value, residual, _: (value * 1, residual)] * calls, x, x),
    ]
    samples: list[list[float]] = [[] for _ in laps]
    for _ in range(SPANS.rounds):
        for lap, own in zip(laps, samples, strict=True):
            time.sleep(SPANS.rest)
            own.append(lap.measure(lambda: None))
    print(json.dumps(samples))
