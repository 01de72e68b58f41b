"""The ladders: their rungs in order, the idea that each adds, the counter that shows it, and the library to match."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gpt2block.profiling import ncu
from gpt2block.results.job import Variant
from gpt2block.tasks.common.variants import BASE, plain

GEMMS, ATTENTION, LAYERNORM = ("qkv", "proj", "mlp"), ("attention",), ("layernorm",)
ANY_TYPE, FP32, SIXTEEN_BIT = ("bf16", "fp16", "fp32"), ("fp32",), ("bf16", "fp16")


@dataclass(frozen=True)
class Counter:
    title: str
    metric: str | None  # under Nsight Compute's name. None counts the kernels
    kind: Literal["count", "percent", "ratio"] = "count"


SECTORS = Counter("global sectors", "memory_l2_theoretical_sectors_global")
WAVEFRONTS = Counter("shared wavefronts", "memory_l1_wavefronts_shared")
INSTRUCTIONS = Counter("instructions", "inst_executed")
CONFLICTS = Counter("bank conflicts", ncu.CONFLICTS)
LONG_SCOREBOARD = "smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio"
MEMORY_STALLS = Counter("memory stalls", LONG_SCOREBOARD, "ratio")
TENSOR = Counter("tensor cores busy", ncu.TENSOR, "percent")
KERNELS = Counter("kernels", None)


@dataclass(frozen=True)
class LadderStep:
    name: str
    idea: str
    variant: Variant
    counter: Counter | None = None  # what the step should move, if Nsight Compute can see it
    plain_calls: bool = False  # timed without a CUDA graph


@dataclass(frozen=True)
class Ladder:
    title: str
    stages: tuple[str, ...]  # none for the whole block
    dtypes: tuple[str, ...]
    steps: Sequence[LadderStep]
    library: Variant | None  # None for a copy of the stage's input, which no job can run
    remark: str = ""

    @property
    def variants(self) -> tuple[Variant, ...]:
        """The top rung is the candidate."""
        everyone = [*(step.variant for step in reversed(self.steps)), self.library]
        return tuple({variant.name: variant for variant in everyone if variant}.values())


def swapped(name: str, kernel: str, stages: tuple[str, ...]) -> Variant:
    return Variant(name, BASE, dict.fromkeys(stages, kernel))


def steps_of(stages: tuple[str, ...], *rungs: tuple[str, str, Counter | None]) -> list[LadderStep]:
    return [LadderStep(name, idea, swapped(name, f"ladder.{name}", stages), counter) for name, idea, counter in rungs]


CUBLAS = swapped("cuBLAS", "libs", GEMMS)
FLASH = replace(swapped("PyTorch flash", "libs", ATTENTION), params={"attention": {"backend": "flash"}})

CUBLAS_REMARK = "qkv is like for like. In proj and mlp, cuBLAS has the residual added by a launch of its own."
CACHE_REMARK = "Rows that fit the L2 cache never reach device memory. Large inputs start at about batch=64."
PLAIN_REMARK = "eager's time is the host's, from an idle card to an idle card. graph is the same kernels."

GEMM_FP32 = steps_of(
    GEMMS,
    ("naive", "a thread per output", None),
    ("coalesced", "coalesced loads", SECTORS),
    ("shared", "tiles in shared memory", SECTORS),
    ("registers", "tiles in registers", WAVEFRONTS),
    ("vectors", "vector loads", INSTRUCTIONS),
    ("pipeline", "cp.async, warp tiles", MEMORY_STALLS),
)
GEMM_16BIT = steps_of(
    GEMMS,
    ("wmma", "tensor cores", None),
    ("mma", "mma.sync, swizzled tiles", CONFLICTS),
    ("wgmma", "wgmma and TMA", INSTRUCTIONS),
    ("persistent", "specialised warps", TENSOR),
)
ATTENTION_STEPS = steps_of(
    ATTENTION,
    ("scores", "scores in memory", None),
    ("online", "online softmax", SECTORS),
    ("mma", "mma.sync", TENSOR),
    ("wgmma", "wgmma and TMA", INSTRUCTIONS),
)
LAYERNORM_STEPS = steps_of(
    LAYERNORM,
    ("thread", "a thread per row", None),
    ("warp", "a warp per row", SECTORS),
    ("vectors", "vector loads", INSTRUCTIONS),
)
BLOCK_STEPS = (
    LadderStep("eager", "plain calls", plain(BASE), plain_calls=True),
    LadderStep("graph", "a CUDA graph", plain(BASE)),
    LadderStep("epilogues", "fused epilogues", Variant("epilogues", "ladder.epilogues"), KERNELS),
    LadderStep("folded", "folded LayerNorm", Variant("folded", "ladder.folded", launch="chain"), KERNELS),
    LadderStep("dependent", "dependent launch", Variant("dependent", "ladder.dependent", launch="chain")),
    LadderStep("single", "one megakernel", Variant("single", "ladder.dependent", launch="single"), KERNELS),
)

LADDERS = {
    "gemm_fp32": Ladder("The fp32 GEMM", GEMMS, FP32, GEMM_FP32, library=CUBLAS, remark=CUBLAS_REMARK),
    "gemm_16bit": Ladder("The 16-bit GEMM", GEMMS, SIXTEEN_BIT, GEMM_16BIT, library=CUBLAS, remark=CUBLAS_REMARK),
    "attention": Ladder("Attention", ATTENTION, SIXTEEN_BIT, ATTENTION_STEPS, library=FLASH),
    "layernorm": Ladder("LayerNorm", LAYERNORM, ANY_TYPE, LAYERNORM_STEPS, library=None, remark=CACHE_REMARK),
    "block": Ladder("The block", (), SIXTEEN_BIT, BLOCK_STEPS, library=plain("libs"), remark=PLAIN_REMARK),
}
