"""One `result.json`, read back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from gpt2block.job import Ablation, Architecture, Case, Peak
from gpt2block.result import Run, Timeline

HEAD_DIM = 64  # of every GPT-2, so `heads` is a setting only where it departs from this


@dataclass(frozen=True)
class Device:
    name: str
    peak: Peak | None


@dataclass(frozen=True)
class Source:
    """Where the weights came from."""

    name: str
    layer: Any  # a number, "all", or None for one random block


@dataclass(frozen=True)
class Request:
    """What was asked of a contender."""

    impl: str
    swaps: Mapping[str, str] = field(default_factory=dict)
    launch: str = "auto"
    params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """Under the command line's keys."""
        params = {f"params.{stage}.{key}": value for stage, own in self.params.items() for key, value in own.items()}
        return {"impl": self.impl, **self.swaps, "launch": self.launch, **params}


@dataclass(frozen=True)
class Record:
    """A run that did not pass has no time, timeline or counters here, whatever its file says."""

    label: str  # unique in a report, and never a whole path
    runs: tuple[Run, ...]  # the subject first
    request: Request  # the subject's
    case: Case
    architecture: Architecture
    weights: Source
    device: Device
    versions: Mapping[str, str]
    ablation: Ablation | None

    @property
    def subject(self) -> Run:
        return self.runs[0]

    @property
    def main_runs(self) -> tuple[Run, ...]:
        """Without those of an ablation's steps that passed and are neither its base nor the subject."""
        if self.ablation is None:
            return self.runs
        steps = {*self.ablation.alone.values(), *self.ablation.cumulative.values()}
        steps -= {self.ablation.base, self.subject.name}
        return tuple(run for run in self.runs if run.name not in steps or run.verdict != "pass")

    @property
    def timelines(self) -> dict[str, Timeline]:
        return {run.name: run.timeline for run in self.runs if run.timeline and run.timeline.kernels}

    @property
    def settings(self) -> dict[str, Any]:
        """The case under the command line's keys. A key whose value follows from another's is None."""
        case, model = self.case, self.architecture
        return {
            **{key: value for key, value in asdict(case).items() if key != "repack"},
            "workload": "leetgpu" if case.repack else None,
            "matmul": None if case.matmul == case.dtype else case.matmul,
            "width": model.n_embd,
            "heads": None if model.n_embd == HEAD_DIM * model.n_head else model.n_head,
            "n_inner": None if model.inner == 4 * model.n_embd else model.inner,
            "model": self.weights.name,
            "layer": self.weights.layer,
        }

    @property
    def title(self) -> str:
        return self.case.title(self.architecture.n_embd)

    @property
    def conditions(self) -> str:
        return f"{self.title}, on {self.device.name}"
