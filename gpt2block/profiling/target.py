"""The process that a profiler watches. It builds and warms up the contenders, and only then starts the capture."""

import contextlib
import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gpt2block import ranges
from gpt2block.contract import STEPS, Span, TileRun
from gpt2block.job import Contender, Job
from gpt2block.models.blocks import HFBlock, duplicate
from gpt2block.plan import narrowest
from gpt2block.profiling import perfetto
from gpt2block.profiling.script import BY_STAGE, STEADY, Act, Order, label
from gpt2block.steps import chain
from gpt2block.timing.calls import block_call, repacking, with_caches
from gpt2block.timing.laps import GraphLap, Lap
from gpt2block.timing.race import copies, method
from gpt2block.verdict.bench import build, spans_for
from gpt2block.verdict.trials import Trial, prepare
from gpt2block.worker.contest import open_device

LAPS = 5
SCOPES: dict[str, ranges.Scope] = {
    "torch": torch.profiler.record_function,
    "ncu": torch.cuda.nvtx.range,  # NVTX with plain strings, which ncu's export spells out
}
PRIVATE = ("traceName", "host_name")  # entries of PyTorch's trace that name a path and the machine


@dataclass(frozen=True)
class Player:
    act: Act
    by_stage: Lap
    steady: Lap | None  # None for ncu, which replays each kernel by itself


def perform(order: Order, acts: Path) -> None:
    job = order.job
    ranges.redirected, ranges.tiles_traced = SCOPES.get(job.profile), job.profile == "tiles"
    with torch.no_grad():
        trial = prepare(job, open_device(job)).activations
        sources = [duplicate(trial.source) for _ in range(1 if job.profile == "ncu" else copies(job, STEPS))]
        players = [rehearse(contender, sources, trial, job) for contender in job.contenders]
        acts.write_bytes(pickle.dumps([player.act for player in players]))
        if ranges.tiles_traced:
            return
        with torch_trace(order) if job.profile == "torch" else torch.cuda.profiler.profile():
            for player in players:
                play(player)


def rehearse(contender: Contender, sources: Sequence[HFBlock], trial: Trial, job: Job) -> Player:
    blocks = [build(contender, source, job.case) for source in sources]
    x, spans, mode = trial.x, spans_for(blocks[0], trial), method(job, contender)
    once = chain([span.run for span in telling(spans, cached=trial.history is not None)])
    calls, _ = with_caches([repacking(blocks[0], once) if job.case.repack else once], trial, STEPS)
    by_stage, steady = Lap(calls, x, x), None
    if job.profile != "ncu":
        calls, _ = with_caches([block_call(block, job.case) for block in blocks], trial, STEPS)
        steady = (GraphLap if mode == "graph" else Lap)(calls, x, x)
    for lap in filter(None, (by_stage, steady)):
        lap.run()
        lap.wait()
    kernels = {name: stages for span in (*spans, *narrowest(spans)) for name, stages in span.kernels.items()}
    tiles: list[TileRun] = []
    if steady and (take := blocks[0]._spans[0].tiles):
        take()  # those of the warm-up
        steady.run()
        tiles = take()
    return Player(Act(contender.name, mode, LAPS, len(blocks), kernels, tuple(tiles)), by_stage, steady)


def telling(spans: Sequence[Span], cached: bool) -> list[Span]:
    """The spans themselves where their kernels' names tell the stages, and otherwise their parts.

    No span lists the kernels that write a cache.
    """
    return [part for span in spans for part in ((span,) if span.kernels and not cached else span.parts or (span,))]


def play(player: Player) -> None:
    opened = ranges.scope() or contextlib.nullcontext
    with opened(label(player.act.name)):
        if player.steady:  # a profiler is slow over the first replay that it sees
            player.steady.run()
            player.steady.wait()
        with opened(BY_STAGE):
            player.by_stage.run()
            player.by_stage.wait()
        if player.steady:
            with opened(STEADY):
                for _ in range(LAPS):
                    player.steady.run()
                player.steady.wait()


@contextlib.contextmanager
def torch_trace(order: Order) -> Iterator[None]:
    kinds, file = torch.profiler.ProfilerActivity, order.folder / perfetto.REPORT
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if order.job.card else [kinds.CPU]) as profiler:
        yield
    profiler.export_chrome_trace(str(file))
    trace = json.loads(file.read_bytes())
    file.write_text(json.dumps({key: value for key, value in trace.items() if key not in PRIVATE}), encoding="utf-8")
