"""Refuses a job that cannot fit before anything is allocated. Importing this does not import PyTorch."""

import contextlib
import os
from pathlib import Path

import pynvml

from gpt2block.job import Architecture, Card, Job, Model, Refusal
from gpt2block.roofline import ELEMENT_BYTES, cache_bytes

GB = 10**9
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# In widths a token, for the input, the second input and the probe:
ANSWERS = 27  # in fp32
INPUTS = 40  # in the storage type, with the buffers that they arrive in and one call's tensors
EXACT_COPIES, STORED_COPIES, TIMED_COPIES = 2, 6, 12  # of the weights
STORED_CACHES = 5  # those of the three trials, and the buffers that they arrive in
CACHE_MAKING = 8  # widths a cached token, in fp32


def weights_of(block: Architecture) -> int:
    return block.n_embd * (4 * block.n_embd + 2 * block.inner)


def needed(job: Job) -> int:
    """Bytes that the harness holds at once. What a kernel allocates for itself comes on top."""
    model, size = job.model.architecture, ELEMENT_BYTES[job.case.dtype]
    copies = STORED_COPIES + TIMED_COPIES * bool(job.timed and job.card)
    activations = job.case.batch * job.case.seq * model.n_embd
    laps = 2 * TIMED_COPIES if job.card else 1  # a graph's and the plain calls', for each contender
    caches = cache_bytes(job.case, model.n_embd) * (STORED_CACHES + laps * len(job.contenders) * job.timed)
    caches += job.case.batch * job.case.context * model.n_embd * 4 * CACHE_MAKING
    return weights_of(model) * (8 * EXACT_COPIES + size * copies) + activations * (4 * ANSWERS + size * INPUTS) + caches


def capacity(card: Card | None) -> int | None:
    """None where the driver does not tell."""
    if card:
        try:
            pynvml.nvmlInit()
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(card.uuid)).total)
        except pynvml.NVMLError:
            return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def require_room(job: Job) -> None:
    case = job.case
    shape = f"{case.shape(job.model.architecture.n_embd)} in {case.dtype}"
    require(needed(job), job.card, shape, f"Lower batch=, seq={', context=' * bool(case.context)} or width=.")
    if job.all_layers:
        require_room_for_whole(job.model, case.dtype, job.card)


def require_room_for_whole(model: Model, dtype: str, card: Card | None) -> None:
    """Counts every block in the storage type and in float64. The embeddings and the logits come on top."""
    need = model.depth * weights_of(model.architecture) * (ELEMENT_BYTES[dtype] + 8)
    what = f"A model of {model.depth} blocks of width {model.architecture.n_embd} in {dtype}"
    require(need, card, what, "Choose a smaller model= or width=.")


def require(need: int, card: Card | None, what: str, advice: str) -> None:
    if (room := capacity(card)) and need > room:
        holder = f"the {card.name}" if card else "this machine"
        raise Refusal(
            f"{what} needs about {need / GB:,.1f} GB with its reference answers, "
            f"and {holder} has {room / GB:,.1f} GB. {advice}"
        )
