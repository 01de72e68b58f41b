"""A `result.json`, written and read back. The names of these fields, and of those in `run.py`, are the format."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import msgspec

from gpt2block.core.errors import UsageError
from gpt2block.core.family import Hyperparameters
from gpt2block.families import find_family
from gpt2block.results import documents
from gpt2block.results.attempt import Attempt
from gpt2block.results.job import Ablation, Case, Job, Peak, Variant
from gpt2block.results.run import SCREENED, Run, UserFile

FORMAT = 1
CORRECT, WRONG, COULD_NOT_RUN = 0, 1, 2  # exit statuses
FOLDERS = re.compile(r"(?<![\w.:/)\]}])/(?:[^\s/'\"]+/)+")  # the folders of an absolute path

Input = Literal["text", "random tokens", "random"]  # the first two are hidden states


@dataclass(frozen=True)
class Machine:
    """What a worker found where it ran."""

    device: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    arch: int | None = None
    peak: Peak | None = None


@dataclass(frozen=True)
class Checkpoint:
    """The entries of `Result.model` that every family has."""

    name: str
    layer: int | Literal["all"] | None = None  # None for one random block
    gelu_substituted: bool = False
    family: str = "gpt2"  # format 1 began without it


@dataclass(frozen=True, kw_only=True)
class Result:
    format: int
    runs: Annotated[tuple[Run, ...], msgspec.Meta(min_length=1)]  # the candidate, and then the baselines
    ablation: Ablation | None = None
    case: Case
    model: dict[str, Any]  # a `Checkpoint` and its family's `Architecture`, side by side
    input: Input | None = None
    seed: int = 0
    thorough: bool = False
    trials: str = "all"
    device: DeviceInfo
    versions: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # where the run's own time went
    attempt: Attempt | None = None  # with watch=true or gpt2block.run

    @classmethod
    def of(
        cls, job: Job, runs: Iterable[Run], machine: Machine, seconds: Mapping[str, float], input: Input | None = None
    ) -> Self:
        """People share these files, so this names every field that it takes from the job, and none is a path."""
        model = job.model
        layer: int | Literal["all"] | None = "all" if job.all_layers else model.layer if model.folder else None
        checkpoint = Checkpoint(model.name, layer, model.gelu_substituted, model.family.name)
        return cls(
            format=FORMAT,
            runs=tuple(with_request(run, variant) for run, variant in zip(runs, job.variants, strict=True)),
            ablation=job.ablation,
            case=job.case,
            model=asdict(checkpoint) | asdict(model.architecture),
            input=input,
            seed=job.seed,
            thorough=job.thorough,
            trials=job.trials,
            device=DeviceInfo(machine.device, job.device.arch if job.device else None, job.peak),
            versions=dict(machine.versions),
            seconds=dict(seconds),
        )

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Unknown fields are ignored. A UsageError's message completes a sentence that starts with the file's name."""
        try:
            document = documents.parse(content)
        except ValueError as error:
            raise UsageError(f"is not JSON that can be read ({error}).") from error
        version = document.get("format") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise UsageError(f"has format {version}, and this gpt2block reads format {FORMAT}. Upgrade gpt2block.")
        try:
            result = msgspec.convert(document, cls)
            result.check()
        except (msgspec.ValidationError, UsageError, ArithmeticError) as error:
            raise UsageError(f"is not a valid result: {str(error).rstrip('.')}.") from error
        return result

    def check(self) -> None:
        names = [run.name for run in self.runs]
        if self.format != FORMAT:
            raise UsageError(f"`$.format` is {self.format}, and should be {FORMAT}")
        if len(set(names)) < len(names):
            raise UsageError("The names in `$.runs` should be unique")
        if self.ablation and (unknown := self.ablation.names - set(names)):
            raise UsageError(f"`$.ablation` names {min(unknown)!r}, which is no run")
        if not self.candidate.impl:
            raise UsageError("`$.runs[0].impl` is missing")
        if keys := [key for key, value in self.model.items() if isinstance(value, float) and not math.isfinite(value)]:
            raise UsageError(f"`$.model.{keys[0]}` should be finite")
        self.case.title(self.hparams.width)  # finds the family, its architecture and the precision

    def to_json(self) -> str:
        shared = replace(
            self,
            runs=tuple(replace(run, reason=run.reason and FOLDERS.sub("", run.reason)) for run in self.runs),
            seconds={phase: round(seconds, 2) for phase, seconds in self.seconds.items()},
        )
        return json.dumps(asdict(shared), indent=1, allow_nan=False) + "\n"

    @property
    def candidate(self) -> Run:
        return self.runs[0]

    @property
    def checkpoint(self) -> Checkpoint:
        return msgspec.convert(self.model, Checkpoint)

    @property
    def hparams(self) -> Hyperparameters:
        return msgspec.convert(self.model, find_family(self.checkpoint.family).architecture).hparams

    @property
    def title(self) -> str:
        return self.case.title(self.hparams.width)

    @property
    def main_runs(self) -> tuple[Run, ...]:
        """Without those of an ablation's steps that went as they should, and are neither its base nor the candidate."""
        between = self.ablation.names - {self.ablation.base, self.candidate.name} if self.ablation else ()
        runs = (run for run in self.runs if SCREENED not in run.notices)  # a tuning can have hundreds of those
        return tuple(run for run in runs if run.name not in between or run.verdict != "pass" or run.timing == "stream")

    @property
    def exit_status(self) -> int:
        return {"pass": CORRECT, "fail": WRONG}.get(self.candidate.verdict, COULD_NOT_RUN)


def with_request(run: Run, variant: Variant) -> Run:
    return replace(
        run,
        impl=str(variant.impl),
        swaps={stage: str(choice) for stage, choice in variant.swaps.items()},
        launch=variant.launch,
        params={stage: dict(tunables) for stage, tunables in variant.params.items()},
        files={key: UserFile(file.name, file.sha256) for key, file in variant.files.items()},
    )
