"""What was found of one variant. msgspec checks these annotations when a result is read back."""

import sys
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from gpt2block.core.family import STEPS
from gpt2block.results.job import Positive

Verdict = Literal["pass", "fail", "error", "unsupported"]
Method = Literal["graph", "stream", "cpu"]
Tracer = Literal["nsys", "torch"]
SCREENED = "It dropped out in the screen, so it was not timed interleaved with the final's runs."  # of task=tune
MARKS = {"none": ".", "some": "+", "most": "#", "NaN": "N"}  # of a picture, by which of a cell's values are wrong

Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Duration = Annotated[float, Meta(ge=0, lt=1e300)]
Size = Annotated[int, Meta(gt=0, lt=2**62)]
Index = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=0, lt=2**62)]
Names = Annotated[tuple[str, ...], Meta(min_length=1)]
Marks = Annotated[str, Meta(pattern=r"^[.+#N]+\Z")]


@dataclass(frozen=True)
class Check:
    """The worst error of one output by one measure, in the verdict's units."""

    trial: str
    measure: Literal["rms", "element"]
    error: Finite | None  # None if the output is not finite
    allowance: Size | Positive  # the tolerance
    where: str

    @property
    def share(self) -> float:
        return float("inf") if self.error is None else self.error / self.allowance


@dataclass(frozen=True)
class Diagnosis:
    """The first wrong output. Places and shapes are (batch row, token, feature)."""

    trial: str
    shape: tuple[Size, Size, Size]
    worst: tuple[int, int, int]
    got: Finite | None  # None if it is not finite
    expected: Finite
    patterns: tuple[str, ...]
    cell: tuple[Size, Size]  # the tokens and features under one mark of the picture
    picture: Annotated[tuple[Marks, ...], Meta(min_length=1)]


@dataclass(frozen=True)
class Time:
    """Microseconds per call."""

    median_us: Finite
    interval_us: tuple[Finite, Finite]
    samples_us: tuple[Finite, ...]

    def __post_init__(self) -> None:
        if not 0 < self.interval_us[0] <= self.median_us <= self.interval_us[1]:
            raise ValueError("A time should be above zero and in its interval")


@dataclass(frozen=True)
class Rates:
    tflops: Finite
    gb_per_s: Finite
    roofline_us: Finite | None
    roofline_share: Finite | None


@dataclass(frozen=True)
class SpanResult:
    steps: Names
    ran_by: str
    check: Check | None  # the one closest to its tolerance
    time: Time | None = None
    rates: Rates | None = None

    def __post_init__(self) -> None:
        if not set(self.steps) <= set(STEPS):
            raise ValueError(f"A span should have known steps, not {self.steps}")


@dataclass(frozen=True)
class Kernel:
    name: str
    stages: tuple[str, ...]
    start_us: Finite
    duration_us: Duration
    own_us: Duration  # what no earlier kernel overlaps, not even one of the block before
    gap_us: Duration  # the idle time before it


@dataclass(frozen=True)
class Timeline:
    """One block in the steady state."""

    source: Tracer
    mode: Method
    kernels: tuple[Kernel, ...]  # in the order of their start


@dataclass(frozen=True)
class Tile:
    """One tile within a megakernel. Times count from the end of the block before."""

    stages: Names
    sm: Index
    worker: Index  # among those of its CTA: a consumer warpgroup, or in decode the whole CTA
    row: int  # where its output starts
    column: int  # likewise. In decode, it numbers the stage's CTAs
    asked_us: Finite  # the worker was free for it
    started_us: Finite  # its operands had come
    ended_us: Finite  # its results were stored


@dataclass(frozen=True)
class SourceLine:
    file: str  # without its folders
    line: Index
    text: str
    samples_pct: Finite  # of all the warps that were sampled in the kernel
    stall: str | None


@dataclass(frozen=True)
class Counters:
    """One kernel, run alone. A counter that the card lacks, or that an older file does, is None."""

    name: str
    stages: tuple[str, ...]
    duration_us: Finite
    tensor_pct: Finite | None
    dram_pct: Finite | None
    l2_pct: Finite | None
    occupancy_pct: Finite | None
    bank_conflicts: int | None
    stall: str | None  # the largest of `stalls`
    bound: str  # the diagnosis, as a sentence
    cause: str | None = None  # the same in a word
    dram_bytes: Count | None = None
    l2_bytes: Count | None = None
    local_bytes: Count | None = None  # spills, and arrays that registers cannot hold
    instructions: Count | None = None
    registers: Count | None = None
    ctas: Count | None = None
    stalls: dict[str, Finite] = field(default_factory=dict)  # percentages, the largest first
    lines: tuple[SourceLine, ...] = ()  # the hottest


@dataclass(frozen=True)
class Closeness:
    """Of one version of the model to float64, over the bundled text. A figure that is not finite is None."""

    logits_error: Finite | None  # rms, once each token's mean logit is taken out
    perplexity: Finite | None


@dataclass(frozen=True)
class ModelCheck:
    tokens: int
    blocks: tuple[Check, ...]  # each alone, on the float64 model's hidden state
    logits: Check
    perplexity: Check
    ours: Closeness
    stock: Closeness  # Hugging Face at the same precision
    exact_perplexity: Finite | None
    unquantised_perplexity: Finite | None = None  # with a quantised format: Hugging Face's without it


@dataclass(frozen=True)
class Margin:
    """A LeetGPU entry's worst element in one case, over all the seeds."""

    trial: str
    decides: bool  # it is one of the challenge's own cases
    share: Finite | None  # of its tolerance; None if there is no number to give
    where: str  # the element, or what went wrong
    crashed: bool = False

    @property
    def passed(self) -> bool:
        return self.share is not None and self.share <= 1

    def severity(self) -> float:
        return float("inf") if self.share is None else self.share


@dataclass(frozen=True)
class UserFile:
    name: str
    sha256: str


@dataclass(frozen=True)
class Run:
    """It has times only if it passed."""

    name: str
    verdict: Verdict
    median_us: Finite | None = field(default=None, init=False)  # that of `time`, where jq finds it easily
    reason: str | None = None
    notices: tuple[str, ...] = ()  # what its verdict and its times do not say, whether it passed or not
    failed_stage: str | None = None
    stages: dict[str, str] = field(default_factory=dict)
    check: Check | None = None  # of the whole block, the one closest to its tolerance
    format_error: Finite | None = None  # of quantising alone: the mean token's, as a share of the block's update
    spans: tuple[SpanResult, ...] = ()
    diagnosis: Diagnosis | None = None
    sanitized: bool = False
    timing: Method | None = None
    time: Time | None = None
    plain_call: Time | None = None
    no_graph: Time | None = None  # device time of plain calls. Taken only if some variant of the job has no graph
    rates: Rates | None = None
    sm_clock_mhz: int | None = None
    timeline: Timeline | None = None
    counters: tuple[Counters, ...] | None = None
    tiles: tuple[Tile, ...] | None = None
    all_layers: ModelCheck | None = None
    # What was asked for:
    impl: str = ""
    swaps: dict[str, str] = field(default_factory=dict)
    launch: str = "auto"
    params: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, UserFile] = field(default_factory=dict)
    # Of task=judge alone. There `impl` is cuda, triton or torch, and `check` the worst case that decides, out of 1.
    cases: tuple[Margin, ...] | None = None
    seeds: int | None = None  # how many were tried
    sha256: str | None = None  # of the entry's source
    target: str | None = None  # nvcc's

    def __post_init__(self) -> None:
        object.__setattr__(self, "median_us", self.time.median_us if self.time else None)

    @property
    def device_time_without_graph(self) -> Time | None:
        """The judge has no graphs. Its `time` is device time wherever that is not the plain call's."""
        by_judge = self.cases is not None and self.timing == "stream" and self.time != self.plain_call
        return self.time if by_judge else self.no_graph

    @property
    def has_only_wall_time(self) -> bool:
        """On a GPU."""
        return self.timing == "stream" and not self.device_time_without_graph

    def untimed(self) -> Self:
        """Without any figure that was measured."""
        return replace(
            self,
            spans=tuple(replace(span, time=None, rates=None) for span in self.spans),
            timing=None,
            time=None,
            plain_call=None,
            no_graph=None,
            rates=None,
            sm_clock_mhz=None,
            timeline=None,
            counters=None,
            tiles=None,
        )
