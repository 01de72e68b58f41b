"""task=tune: verifies and times every combination of some tunables' values, and saves the winner as a config."""

import itertools
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpt2block.core.errors import UsageError
from gpt2block.core.family import spans_of
from gpt2block.core.fusions import canonical
from gpt2block.report.format import assignments
from gpt2block.report.terminal.console import Terminal
from gpt2block.results import folders
from gpt2block.results.job import Job, Variant, numbered
from gpt2block.results.result import Result
from gpt2block.tasks.common.jobs import choose_device, job_of, published
from gpt2block.tasks.common.task import Config, Option, Outcome, Task, key, program
from gpt2block.tasks.common.variants import changed, variants_of
from gpt2block.tasks.tune import progress, saved
from gpt2block.tasks.tune.ahead import compiling_ahead
from gpt2block.tasks.tune.ranking import Ranking, render
from gpt2block.tasks.tune.search import BATCH, FINALISTS, TuneRequest
from gpt2block.worker import devices
from gpt2block.worker.supervisor import Supervisor

MOST_COMBINATIONS = 256
EXAMPLE = "params.qkv.block_m=64,128 params.qkv.block_n=96,128,192"

Grid = Mapping[tuple[str, str], Sequence[Any]]  # the values to try, by stage and tunable


@dataclass
class TuneConfig(Config):
    tuned: str | None = key(None, f"in any later command: the {saved.NAME} that it saved, or its folder", "text")


@dataclass
class GridOption(Option):
    """The value of `task` in a tuning. `params` has the first value of each of the grid's tunables."""

    grid: Grid = field(default_factory=dict)


@dataclass(frozen=True)
class Tuning:
    job: Job  # its variants are the default, the combinations and the baselines
    labels: Mapping[str, str]  # the values that tell each combination from the others, by its name
    steps: frozenset[str]  # those that the grid tunes


def too_many(found: str) -> UsageError:
    advice = "Give fewer values, or tune one stage at a time."
    return UsageError(f"{found}, and the limit of task=tune is {MOST_COMBINATIONS} combinations. {advice}")


def grid_of(config: TuneConfig) -> Grid:
    if not isinstance(config.task, GridOption):
        raise UsageError(f"task=tune has nothing to try. Give a tunable several values, as in {EXAMPLE}.")
    grid = {(canonical(stage), name): values for (stage, name), values in config.task.grid.items()}
    if (count := math.prod(map(len, grid.values()))) > MOST_COMBINATIONS:
        raise too_many(f"These values make {count:,} combinations")
    for (stage, name), values in grid.items():
        for value in values:
            if not (isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))):
                raise UsageError(f"params.{stage}.{name} has the value {value}. Give numbers, names, true or false.")
    return grid


def prepare(config: TuneConfig) -> Tuning:
    """The default has none of the tunables of the stages that are being tuned, and keeps those of the others."""
    grid = grid_of(config)
    given = {canonical(stage): tunables for stage, tunables in config.params.items()}
    keys = {stage for stage, _ in grid}
    device = choose_device(config.gpu)
    untuned = {stage: tunables for stage, tunables in given.items() if stage not in keys}
    default, *baselines = variants_of(replace(config, params=untuned), device)
    combinations, labels = {}, {}
    for values in itertools.product(*grid.values()):
        params = {stage: dict(tunables) for stage, tunables in given.items()}
        own = {}
        for (stage, name), value in zip(grid, values, strict=True):
            params[stage][name] = own[f"{stage}.{name}" if len(keys) > 1 else name] = value
        variant = changed(default, {"params": params})
        combinations[variant.name], labels[variant.name] = variant, assignments(own)
    variants = [default, *combinations.values(), *baselines]
    names = numbered([variant.name for variant in variants])
    variants = [replace(variant, name=name) for variant, name in zip(variants, names, strict=True)]
    at_once = variants[: FINALISTS + max(BATCH, 1 + len(baselines))]  # as many as the device must have room for
    job = replace(job_of(config, device, at_once), variants=tuple(variants))
    return Tuning(job, labels, frozenset(step for key in keys for span in spans_of(key) for step in span))


def run(tuning: Tuning, folder: Path, terminal: Terminal) -> Outcome:
    job = tuning.job
    request = TuneRequest(job, combinations=tuple(tuning.labels))
    supervisor = Supervisor(request)
    shown = progress.shown(terminal, len(tuning.labels), lambda: request.tried)
    with shown, devices.holding(job.device), compiling_ahead(job):
        supervisor.run()
    result = supervisor.result((request.runs[variant.name] for variant in job.variants), request.input)
    ranking = Ranking.of({run.name: run for run in result.runs}, job.variants[0].name, request.combinations)
    result = replace(result, runs=tuple(ranking.runs))
    terminal.out.print(render(ranking, result, tuning.labels, tuning.steps, terminal.out.width))
    outcome = published(job, result, folder)
    if not ranking.winner or outcome.faults:
        return outcome
    winner = next(variant for variant in job.variants if variant.name == ranking.winner.name)
    return replace(outcome, written=(*outcome.written, save(winner, result, folder, terminal)))


def save(winner: Variant, result: Result, folder: Path, terminal: Terminal) -> Path:
    """Prints both ways to name the winner."""
    terminal.line(f"Overrides: {shlex.join(saved.overrides_of(winner))}")
    comment = f"The fastest at {result.title}, on {result.device.name}."
    file = folders.publish(folder, saved.text_of(winner, comment), saved.NAME)
    terminal.line(f"To use them: {program()} {shlex.quote(f'tuned={file}')}")
    return file


TASK = Task(
    summary="verify and time every combination of params.STAGE.NAME=A,B,…",
    config=TuneConfig,
    prepare=prepare,
    run=run,
    takes=("context", "page_size", "kv_dtype", "weights", "padding", "trials", "json"),
    sweeps=True,
    examples={f"task=tune {EXAMPLE}": "the fastest tile, saved as a config"},
)
