"""The least work that a run of steps must do, and the least time that a card needs for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpt2block.contract import STEPS
from gpt2block.job import Architecture, Case, Peak

ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
BOOST = 1.15  # how far a card's clock can rise above the one that its data sheet assumes


@dataclass(frozen=True)
class Work:
    flops: int  # of the matrix products; under a causal mask, only the pairs that it lets through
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

    def floor_us(self, peak: Peak) -> float:
        """No honest time is below this. It leaves activations out, since they can stay in the L2 cache."""
        return microseconds(self.flops, self.streamed_bytes, peak) / BOOST


def microseconds(flops: int, traffic: int, peak: Peak) -> float:
    return max(flops / (peak.tflops * 1e6), traffic / (peak.gb_per_s * 1e3))


def work(steps: Sequence[str], case: Case, architecture: Architecture) -> Work:
    width, inner, rows = architecture.n_embd, architecture.inner, case.batch * case.seq
    matrices = {"qkv": 3 * width * width, "proj": width * width, "mlp": 2 * width * inner}
    vectors = {"ln_1": 2 * width, "qkv": 3 * width, "proj": width, "ln_2": 2 * width, "mlp": inner + width}
    pairs = case.seq * case.context + (case.seq * (case.seq + 1) // 2 if case.causal else case.seq**2)
    flops = 2 * rows * sum(matrices.get(step, 0) for step in steps)
    flops += 4 * case.batch * pairs * width * ("attention" in steps)
    weights = sum(matrices.get(step, 0) + vectors.get(step, 0) for step in steps)

    entering = 3 if steps[0] == "attention" else 1  # in widths
    leaving = 3 if steps[-1] == "qkv" else 1
    reads_residual = steps[0] not in ("ln_1", "ln_2") and ("proj" in steps or "mlp" in steps)
    writes_residual = steps[-1] == "ln_2" and "proj" in steps
    activations = rows * width * (entering + leaving + reads_residual + writes_residual)

    stored = ELEMENT_BYTES[case.dtype]
    reads_originals = case.repack and tuple(steps) == STEPS  # otherwise they can be repacked into the operand type
    weight_size = stored if reads_originals else ELEMENT_BYTES.get(case.matmul, 4)
    return Work(flops, weights * weight_size, activations * stored, cache_bytes(case, width) * ("attention" in steps))


def cache_bytes(case: Case, width: int) -> int:
    positions = case.context and case.context + case.seq
    return 2 * case.batch * positions * width * ELEMENT_BYTES[case.dtype]
