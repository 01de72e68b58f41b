"""Finds and reads `result.json` files, and gives each a short label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpt2block.core.errors import UsageError
from gpt2block.core.precision import INT4
from gpt2block.results import documents
from gpt2block.results.folders import RESULT
from gpt2block.results.job import numbered
from gpt2block.results.result import FOLDERS, Result
from gpt2block.results.run import Run, Timeline

HINT = f"Name a run's folder, a sweep's folder or a {RESULT} in runs=."
MEASURED = ("timing", "time", "plain_call", "rates", "sm_clock_mhz", "timeline", "counters", "tiles")  # of a `Run`
HEAD_DIM = 64  # the default, so `heads` is a setting only where it departs from this


@dataclass(frozen=True, kw_only=True)
class LabelledResult(Result):
    label: str = ""  # unique in a report, and never a whole path

    @property
    def timelines(self) -> dict[str, Timeline]:
        return {run.name: run.timeline for run in self.runs if run.timeline and run.timeline.kernels}

    @property
    def conditions(self) -> str:
        return f"{self.title}, on {self.device.name}"

    @property
    def settings(self) -> dict[str, Any]:
        """The case under the command line's keys. A key whose value follows from another's is None."""
        case, hparams = self.case, self.hparams
        return {
            **{key: getattr(case, key) for key in ("batch", "seq", "causal", "dtype")},
            "matmul": None if case.matmul in (case.dtype, INT4) else case.matmul,
            "weights": INT4 if case.matmul == INT4 else None,
            "context": case.context,
            "page_size": case.page_size or None,
            "kv_dtype": case.kv_dtype,
            "padding": case.padding or 0,
            "workload": "leetgpu" if case.repack else None,
            "family": self.model.get("model_type"),
            "width": hparams.width,
            "heads": None if hparams.heads * HEAD_DIM == hparams.width else hparams.heads,
            "kv_heads": None if hparams.group == 1 else hparams.kv_heads,
            "head_dim": None if hparams.attention_width == hparams.width else hparams.head_dim,
            "n_inner": None if hparams.inner == 4 * hparams.width else hparams.inner,
            "model": self.checkpoint.name,
            "layer": self.checkpoint.layer,
        }

    @property
    def sizes(self) -> dict[str, int]:
        """The numbers behind those `settings` that can be None."""
        of_heads = {key: getattr(self.hparams, key) for key in ("heads", "kv_heads", "head_dim")}
        return {**of_heads, "n_inner": self.hparams.inner, "page_size": self.case.page_size}

    @property
    def choices(self) -> dict[str, Any]:
        """What was asked of the candidate, under the command line's keys."""
        run = self.candidate
        params = {f"params.{stage}.{key}": value for stage, own in run.params.items() for key, value in own.items()}
        return {"impl": run.impl, **run.swaps, "launch": run.launch, **params}


def load(paths: Sequence[Path]) -> list[LabelledResult]:
    files = [file for path in paths for file in find(path)]
    return [read(file, label) for file, label in zip(files, labels(files), strict=True)]


def find(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"{path} does not exist. {HINT}")
    files = sorted(path.rglob(RESULT), key=natural) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} holds no {RESULT}. {HINT}")
    return files


def natural(file: Path) -> list[str | int]:
    """Puts job 10 of a sweep after job 9."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file.parent))]


def labels(files: Sequence[Path]) -> list[str]:
    """The last folders of each path: as many as tell it from the others, and a sweep's name before a job's number."""
    places = [(file.parent if file.name == RESULT else file).resolve().parts[1:] or (RESULT,) for file in files]
    names = []
    for place in places:
        depth = 2 if place[-1].isdecimal() else 1
        while any(other != place and other[-depth:] == place[-depth:] for other in places):
            depth += 1
        names.append("/".join(place[-depth:]))
    return numbered(names)


def read(file: Path, label: str) -> LabelledResult:
    try:
        result = LabelledResult.from_json(documents.read(file))
    except OSError as error:
        raise UsageError(f"{file} cannot be read ({error.strerror}).") from error
    except UsageError as error:
        raise UsageError(f"{file} {error} Repeat the run, or leave it out of runs=.") from error
    runs = tuple(run if run.verdict == "pass" else untimed(run) for run in result.runs)
    return replace(result, label=label, runs=runs)


def untimed(run: Run) -> Run:
    """A run that did not pass shows no figure, whatever its file says."""
    figures: dict[str, Any] = dict.fromkeys(MEASURED)
    spans = tuple(replace(span, time=None, rates=None) for span in run.spans)
    return replace(run, reason=run.reason and FOLDERS.sub("", run.reason), spans=spans, **figures)
