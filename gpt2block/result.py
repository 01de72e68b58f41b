"""What a run found, as `result.json` holds it. Importing this does not import PyTorch."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gpt2block.job import Contender, Job

FORMAT = 1
FOLDERS = re.compile(r"(?<![\w.:/)\]}])/(?:[^\s/'\"]+/)+")  # the folders of an absolute path

Verdict = Literal["pass", "fail", "error", "unsupported"]
Method = Literal["graph", "stream", "cpu"]
Tracer = Literal["nsys", "torch"]
Input = Literal["text", "random tokens", "random"]  # the first two are hidden states
MARKS = {"none": ".", "some": "+", "most": "#", "NaN": "N"}  # of a picture, by which of a cell's values are wrong


@dataclass(frozen=True)
class Check:
    """The worst error of one output by one measure, in the verdict's units."""

    trial: str
    measure: Literal["rms", "element"]
    error: float | None  # None if the output is not finite
    allowance: float
    where: str

    @property
    def share(self) -> float:
        return float("inf") if self.error is None else self.error / self.allowance


@dataclass(frozen=True)
class Diagnosis:
    """The first wrong output. Places and shapes are (batch row, token, feature)."""

    trial: str
    shape: tuple[int, int, int]
    worst: tuple[int, int, int]
    got: float | None  # None if it is not finite
    expected: float
    patterns: tuple[str, ...]
    cell: tuple[int, int]  # the tokens and features under one mark of the picture
    picture: tuple[str, ...]


@dataclass(frozen=True)
class Time:
    """Microseconds per call."""

    median_us: float
    interval_us: tuple[float, float]
    samples_us: tuple[float, ...]


@dataclass(frozen=True)
class Rates:
    tflops: float
    gb_per_s: float
    roofline_us: float | None
    roofline_share: float | None


@dataclass(frozen=True)
class SpanResult:
    steps: tuple[str, ...]
    ran_by: str
    check: Check | None  # the one closest to its allowance
    time: Time | None = None
    rates: Rates | None = None


@dataclass(frozen=True)
class Kernel:
    name: str
    stages: tuple[str, ...]
    start_us: float
    duration_us: float
    own_us: float  # what no earlier kernel overlaps, not even one of the block before
    gap_us: float  # the idle time before it


@dataclass(frozen=True)
class Timeline:
    """One block in the steady state."""

    source: Tracer
    mode: Method
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Tile:
    """One tile within a single launch. Times count from the end of the block before."""

    stages: tuple[str, ...]
    sm: int
    worker: int  # among those of its CTA
    row: int
    column: int
    asked_us: float  # the worker was free for it
    started_us: float  # its operands had come
    ended_us: float


@dataclass(frozen=True)
class Counters:
    """One kernel, run alone. A counter that the card lacks is None."""

    name: str
    stages: tuple[str, ...]
    duration_us: float
    tensor_pct: float | None
    dram_pct: float | None
    l2_pct: float | None
    occupancy_pct: float | None
    bank_conflicts: int | None
    stall: str | None
    bound: str


@dataclass(frozen=True)
class Closeness:
    """Of one version of the model to float64, over the bundled text. A figure that is not finite is None."""

    logits_error: float | None  # rms, once each token's mean logit is taken out
    perplexity: float | None


@dataclass(frozen=True)
class ModelCheck:
    tokens: int
    blocks: tuple[Check, ...]  # each alone, on the float64 model's hidden state
    logits: Check
    perplexity: Check
    ours: Closeness
    stock: Closeness  # Hugging Face at the same precision
    exact_perplexity: float | None


@dataclass(frozen=True)
class Run:
    """One contender's outcome. It has times only if it passed."""

    name: str
    verdict: Verdict
    reason: str | None = None
    failed_stage: str | None = None
    stages: Mapping[str, str] = field(default_factory=dict)
    check: Check | None = None  # of the whole block, the one closest to its allowance
    spans: tuple[SpanResult, ...] = ()
    diagnosis: Diagnosis | None = None
    sanitized: bool = False
    timing: Method | None = None
    time: Time | None = None
    plain_call: Time | None = None
    rates: Rates | None = None
    sm_clock_mhz: int | None = None
    timeline: Timeline | None = None
    counters: tuple[Counters, ...] | None = None
    tiles: tuple[Tile, ...] | None = None
    all_layers: ModelCheck | None = None


@dataclass(frozen=True)
class Machine:
    device: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class Result:
    job: Job
    machine: Machine
    runs: tuple[Run, ...]  # in the order of the job's contenders
    seconds: Mapping[str, float]  # where the run's own time went
    input: Input | None = None

    @property
    def exit_status(self) -> int:
        return {"pass": 0, "fail": 1}.get(self.runs[0].verdict, 2)


def to_json(result: Result) -> str:
    """People share these files, so this names every field that it takes from the job, and none is a path."""
    job, model = result.job, result.job.model
    runs = [describe(run) | request(contender) for run, contender in zip(result.runs, job.contenders, strict=True)]
    document = {
        "format": FORMAT,
        "runs": runs,
        "ablation": asdict(job.ablation) if job.ablation else None,
        "case": asdict(job.case),
        "model": {
            "name": model.name,
            "layer": "all" if job.all_layers else model.layer if model.folder else None,
            **asdict(model.architecture),
            "gelu_substituted": model.gelu_substituted,
        },
        "input": result.input,
        "seed": job.seed,
        "device": {
            "name": result.machine.device,
            "arch": job.card.arch if job.card else None,
            "peak": asdict(job.peak) if job.peak else None,
        },
        "versions": result.machine.versions,
        "seconds": {phase: round(seconds, 2) for phase, seconds in result.seconds.items()},
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def request(contender: Contender) -> dict[str, Any]:
    files = {key: {"name": file, "sha256": file.sha256} for key, file in contender.files.items()}
    return {**{key: getattr(contender, key) for key in ("impl", "swaps", "launch", "params")}, "files": files}


def describe(run: Run) -> dict[str, Any]:
    first = {"name": run.name, "verdict": run.verdict, "median_us": run.time.median_us if run.time else None}
    return {**first, **asdict(run), "reason": run.reason and FOLDERS.sub("", run.reason)}
