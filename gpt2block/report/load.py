"""Finds `result.json` files, checks them, and gives each a short label."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from gpt2block.contract import STEPS
from gpt2block.job import Ablation, Architecture, Case
from gpt2block.report.record import Device, Record, Request, Source
from gpt2block.report.typed import require, typed
from gpt2block.result import FOLDERS, FORMAT, MARKS, Run

RESULT = "result.json"
HINT = f"Name a run's folder, a sweep's folder or a {RESULT} in runs=."


def load(paths: Sequence[Path]) -> list[Record]:
    if not paths:
        raise ValueError(f"There are no runs to report on. {HINT}")
    files = [file for path in paths for file in find(path)]
    return [read(file, label) for file, label in zip(files, labels(files), strict=True)]


def find(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"{path} does not exist. {HINT}")
    files = sorted(path.rglob(RESULT), key=natural) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} holds no {RESULT}. {HINT}")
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
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name} #{count + 1}" if count else name for name, count in zip(names, repeats, strict=True)]


def read(file: Path, label: str) -> Record:
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror}).") from error
    except ValueError as error:
        raise ValueError(f"{file} is not JSON ({error}). {HINT}") from error
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{file} has format {version}, and this gpt2block reads format {FORMAT}. Upgrade gpt2block.")
    try:
        require(version == FORMAT, version, ".format", str(FORMAT))
        return record_of(document, label)
    except ValueError as error:
        raise ValueError(f"{file} is not a valid result: {error}. Repeat the run, or leave it out.") from error


def record_of(document: Mapping[str, Any], label: str) -> Record:
    def part(kind: Any, key: str) -> Any:
        return typed(kind, document.get(key), f".{key}")

    entries = part(tuple[Mapping[str, Any], ...], "runs")
    require(bool(entries), [], ".runs", "a list of at least one run")
    runs: dict[str, Run] = {}
    for index, entry in enumerate(entries):
        where = f".runs[{index}]"
        run = run_of(entry, where)
        require(run.name not in runs, run.name, f"{where}.name", "unique")
        runs[run.name] = run

    device, ablation = part(Device, "device"), part(Ablation | None, "ablation")
    if device.peak:
        require(min(astuple(device.peak)) > 0, astuple(device.peak), ".device.peak", "above zero")
    for name in (ablation.base, *ablation.alone.values(), *ablation.cumulative.values()) if ablation else ():
        require(name in runs, name, "a name in .ablation", "that of a run")
    return Record(
        label=label,
        runs=tuple(runs.values()),
        case=part(Case, "case"),
        request=typed(Request, entries[0], ".runs[0]"),
        architecture=part(Architecture, "model"),
        weights=part(Source, "model"),
        device=device,
        versions=part(Mapping[str, str] | None, "versions") or {},
        ablation=ablation,
    )


def run_of(entry: Mapping[str, Any], where: str) -> Run:
    run: Run = typed(Run, entry, where)
    for span in run.spans:
        require(bool(span.steps) and set(span.steps) <= set(STEPS), span.steps, f"a span of {where}", "known steps")
    for time in filter(None, (run.time, run.plain_call, *(span.time for span in run.spans))):
        low, high = time.interval_us
        figures = (low, time.median_us, high)
        require(0 < low <= time.median_us <= high, figures, f"a time of {where}", "above zero and in its interval")
    for kernel in run.timeline.kernels if run.timeline else ():
        figures = (kernel.duration_us, kernel.own_us, kernel.gap_us)
        require(min(figures) >= 0, figures, f"a kernel's time in {where}", "zero or more")
    for tile in run.tiles or ():
        require(bool(tile.stages) and min(tile.sm, tile.worker) >= 0, tile, f"a tile of {where}", "a stage's, on an SM")
    if found := run.diagnosis:
        sizes = (*found.shape, *found.cell)
        require(min(sizes) > 0, sizes, f"a size in {where}.diagnosis", "above zero")
        drawn = bool(found.picture) and set("".join(found.picture)) <= set(MARKS.values())
        require(drawn, found.picture, f"{where}.diagnosis.picture", f"lines of {' '.join(MARKS.values())}")
    if run.verdict == "pass":
        return run
    spans = tuple(replace(span, time=None, rates=None) for span in run.spans)
    reason = run.reason and FOLDERS.sub("", run.reason)
    return Run(run.name, run.verdict, reason, run.failed_stage, run.stages, run.check, spans, run.diagnosis)
