"""The process that a profiler watches. It warms up the entries, and only then starts the capture."""

import pickle
from pathlib import Path
from typing import Any

import torch

from gpt2block import ranges
from gpt2block.leetgpu.hearing import Entry, Hearing
from gpt2block.leetgpu.loading import Solver
from gpt2block.leetgpu.problems import Problem, Setter
from gpt2block.leetgpu.race import Lap, lap_for
from gpt2block.profiling.script import Act, Order
from gpt2block.profiling.target import LAPS, SCOPES, Player, play, torch_trace
from gpt2block.worker.contest import open_device


@torch.no_grad()
def perform(order: Order, acts: Path) -> None:
    job = order.job
    hearing: Hearing = order.cast
    ranges.redirected = SCOPES.get(job.profile)
    problem = Setter(open_device(job)).draw(hearing.timed, job.seed)
    players = [rehearse(entry, problem, order) for entry in hearing.entries]
    acts.write_bytes(pickle.dumps([player.act for player in players]))
    with torch_trace(order) if job.profile == "torch" else torch.cuda.profiler.profile():
        for player in players:
            play(player)


def rehearse(entry: Entry, problem: Problem, order: Order) -> Player:
    solver = Solver(entry, interpreted=False)
    once: Any = Lap(solver, problem, 1)  # a player only runs its laps and waits for them
    steady: Any = lap_for(solver, problem)
    act = Act(entry.name, "stream" if order.job.card else "cpu", LAPS, steady.calls, {})
    return Player(act, once, None if order.job.profile == "ncu" else steady)
