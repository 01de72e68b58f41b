"""The least work that a run of steps must do, and the least time that a card needs for it."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block.core.family import STEPS, Hyperparameters, stage_of
from gpt2block.core.precision import FP8
from gpt2block.results.job import Case, Job, Model, Peak
from gpt2block.results.run import Rates

BOOST = 1.15  # how far a card's clock can rise above the one that its data sheet assumes
# Several times what any such device does, in any operand type and from any cache:
ANY_CARD = Peak(tflops=10_000, gb_per_s=100_000)
ANY_CPU_CORE = Peak(tflops=20, gb_per_s=2000)


@dataclass(frozen=True)
class Work:
    flops: int  # of the GEMMs; under a causal mask, only the pairs that it lets through
    weight_bytes: int
    activation_bytes: int  # what enters and leaves, and nothing in between
    cache_bytes: int = 0  # the cached keys and values, read once, and the new ones, written once

    @property
    def streamed_bytes(self) -> int:
        """What each block of a model has of its own, and so reads from device memory."""
        return self.weight_bytes + self.cache_bytes

    @property
    def bytes(self) -> int:
        return self.streamed_bytes + self.activation_bytes

    def roofline_us(self, peak: Peak) -> float:
        return microseconds(self.flops, self.bytes, peak)

    def rates(self, us: float, peak: Peak | None) -> Rates:
        best = self.roofline_us(peak) if peak else None
        return Rates(self.flops / us / 1e6, self.bytes / us / 1e3, roofline_us=best, roofline_share=best and best / us)

    def floor_us(self, peak: Peak) -> float:
        """No honest time is below this. It leaves activations out, since they can stay in the L2 cache."""
        return microseconds(self.flops, self.streamed_bytes, peak) / BOOST

    def too_fast(self, us: float, peak: Peak) -> str | None:
        """Why a time cannot be true, to follow the name of what was timed."""
        if us >= (floor := self.floor_us(peak)):
            return None
        times = f"was timed at {us:,.2f} µs, and this device needs {floor:,.2f} µs at least"
        return f"{times}. Some of its work escaped the timing, or was not done."


def ceiling(job: Job) -> Peak:
    """What the floor under a time comes from. Unlike the job's `peak`, it is always known, and never shown."""
    if job.peak:
        return job.peak
    if job.device:
        return ANY_CARD
    cores = os.cpu_count() or 1
    return Peak(tflops=cores * ANY_CPU_CORE.tflops, gb_per_s=cores * ANY_CPU_CORE.gb_per_s)


def microseconds(flops: int, traffic: int, peak: Peak) -> float:
    return max(flops / (peak.tflops * 1e6), traffic / (peak.gb_per_s * 1e3))


def work(steps: Sequence[str], case: Case, model: Model) -> Work:
    """From the shapes in the family's signatures: every matrix is one GEMM over all the new tokens.

    Padding counts for nothing, whether or not a kernel skips it.
    """
    family, hparams, precision = model.family, model.hparams, case.precision
    tokens = real_tokens(case)
    rows = sum(count * new for (_, new), count in tokens.items())
    shapes = [shape for step in steps for shape in family.weight_shapes(step, hparams).values()]
    flops = 2 * rows * sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    cached = 0
    if "attention" in steps:
        pairs = sum(count * visible_pairs(old, new, case.causal) for (old, new), count in tokens.items())
        flops += 4 * pairs * hparams.attention_width
        cached = cache_bytes(case, hparams)

    following = STEPS[(STEPS.index(steps[-1]) + 1) % len(STEPS)]
    features = family.input_features(steps[0], hparams) + family.input_features(following, hparams)
    adds = any(family.signatures[stage_of(step)].adds_residual for step in steps)
    if adds and stage_of(steps[0]) != "layernorm":  # the residual comes in beside the value
        features += hparams.width
    if adds and steps[-1] == "ln_2":  # and leaves beside it
        features += hparams.width

    reads_originals = case.repack and tuple(steps) == STEPS  # otherwise they can be repacked into the operand type
    weight_format = precision.storage if reads_originals else precision.operand
    return Work(
        flops=flops,
        weight_bytes=int(sum(map(math.prod, shapes)) * weight_format.bytes),
        activation_bytes=int(rows * features * precision.storage.bytes),
        cache_bytes=cached,
    )


def real_tokens(case: Case) -> dict[tuple[int, int], int]:
    """How many rows have each pair of counts: cached tokens and new ones, both without padding."""
    if not case.padding:
        return {(case.context, case.seq): case.batch}
    return Counter(
        (max(case.context - start, 0), min(case.context + case.seq - start, case.seq)) for start in case.starts
    )


def visible_pairs(cached: int, new: int, causal: bool) -> int:
    """Of a query and a key, in one row."""
    return new * cached + (new * (new + 1) // 2 if causal else new**2)


def cache_bytes(case: Case, hparams: Hyperparameters) -> int:
    positions = case.context and case.positions - case.padded_positions
    return int(2 * positions * hparams.kv_width * (FP8 if case.kv_dtype else case.precision.storage).bytes)
