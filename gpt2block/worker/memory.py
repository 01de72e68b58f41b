"""Refuses a job that cannot fit before anything is allocated."""

import contextlib
import math
import os
from dataclasses import replace
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.core.family import STEPS
from gpt2block.results.copies import L2_FACTOR, LARGEST_L2, LAYERS, copies_for
from gpt2block.results.job import Case, Device, Job, Model
from gpt2block.worker.devices import memory_bytes

GB = 10**9
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# In widths a token, for the input, the second input and the probe:
ANSWERS = 27  # in fp32
INPUTS = 40  # in the storage type, with the buffers that they arrive in and one call's tensors
# In the storage type, for the pools that timed calls draw from and the outputs that are kept:
TIMED_BLOCK, TIMED_STAGES = 5, 48  # for each variant, and for one at a time
EXACT_COPIES, STORED_COPIES = 2, 6  # of the weights
STORED_CACHES = 5  # those of the three trials, and the buffers that they arrive in
CACHE_MAKING = 8  # widths a cached token, in fp32


def weights_of(model: Model) -> int:
    """The elements of one block's matrices."""
    shapes = (shape for step in STEPS for shape in model.family.weight_shapes(step, model.hparams).values())
    return sum(math.prod(shape) for shape in shapes if len(shape) == 2)


def needed(job: Job) -> int:
    """Bytes that the harness holds at once. What a kernel allocates for itself comes on top."""
    case, hparams = job.case, job.model.hparams
    size = int(case.precision.storage.bytes)
    weight_copies, cache_copies = STORED_COPIES, STORED_CACHES
    widths, for_flushing = INPUTS, 0
    if job.timed:
        widths += TIMED_BLOCK * len(job.variants) + TIMED_STAGES
    if job.timed and job.device:
        copies = {steps: copies_for(job, steps, LARGEST_L2) for steps in (STEPS, *((step,) for step in STEPS))}
        weight_copies += max(copies.values())  # the span that reads least needs the most
        cache_copies += (copies[STEPS] + LAYERS) * len(job.variants)  # a graph's and the plain calls'
        cache_copies += copies["attention",]
        for_flushing = L2_FACTOR * LARGEST_L2
    elif job.timed:
        cache_copies += len(job.variants)
    weights = weights_of(job.model) * (8 * EXACT_COPIES + size * weight_copies)
    activations = case.batch * case.seq * hparams.width * (4 * ANSWERS + size * widths)
    capacity = case.context and case.cache_format.capacity_for(case.context + case.seq)
    one_cache = 2 * case.batch * capacity * hparams.kv_width * size
    caches = one_cache * cache_copies + case.batch * case.context * hparams.width * 4 * CACHE_MAKING
    return weights + activations + caches + for_flushing


def host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def require_room(job: Job) -> None:
    what = f"{job.case.shape(job.model.hparams.width)} in {job.case.dtype}"
    keys = "batch=, seq=, context=" if job.case.context else "batch=, seq="
    # Padding only adds copies, and spreading it takes a step for each row. So an absurd batch is refused without it.
    for case in dict.fromkeys((replace(job.case, padding=0), job.case)):
        require(needed(replace(job, case=case)), job.device, what, f"Lower {keys} or width=.")
    if job.all_layers:
        require_room_for_model(job.model, job.case, job.device)


def require_room_for_model(model: Model, case: Case, device: Device | None) -> None:
    """Counts every block in the storage type and in float64. The embeddings and the logits come on top."""
    need = model.depth * weights_of(model) * int(case.precision.storage.bytes + 8)
    what = f"A model of {model.depth} blocks of width {model.hparams.width} in {case.dtype}"
    require(need, device, what, "Choose a smaller model= or width=.")


def require(need: int, device: Device | None, what: str, advice: str) -> None:
    room = memory_bytes(device) if device else host_bytes()
    if room and need > room:
        holder = f"the {device.name}" if device else "this machine"
        raise UsageError(
            f"{what} needs about {need / GB:,.1f} GB with its reference answers, "
            f"and {holder} has {room / GB:,.1f} GB. {advice}"
        )
