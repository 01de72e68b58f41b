"""How many copies of the weights a batch of timed calls takes, so that each call reads its own from device memory."""

import math
from collections.abc import Sequence

from gpt2block.core.precision import has_linear_layers
from gpt2block.results import roofline
from gpt2block.results.job import Job

LAYERS = 12  # the fewest calls in a batch on a GPU
MOST_COPIES = 96  # where these are too few, the L2 cache is flushed before each batch
L2_FACTOR = 2  # reading this many times the L2 cache's size leaves nothing older in it
LARGEST_L2 = 128 * 2**20  # bytes. Only a CUDA context tells a card's own


def streamed_bytes(job: Job, steps: Sequence[str]) -> int:
    """What one call must read from device memory. A LayerNorm's two vectors are too small to count."""
    work = roofline.work(steps, job.case, job.model)
    return work.streamed_bytes if work.cache_bytes or has_linear_layers(steps) else 0


def copies_for(job: Job, steps: Sequence[str], l2_bytes: int) -> int:
    if not (streamed := streamed_bytes(job, steps)):
        return LAYERS
    return min(max(math.ceil(L2_FACTOR * l2_bytes / streamed), LAYERS), MOST_COPIES)
