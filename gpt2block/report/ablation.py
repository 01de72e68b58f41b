"""What each swap of an ablation buys the whole block."""

from dataclasses import dataclass

from gpt2block.report.compare import compared_times
from gpt2block.report.record import Record
from gpt2block.report.words import change
from gpt2block.result import Run
from gpt2block.timing.estimate import speed_up


@dataclass(frozen=True)
class Swap:
    series: str  # "alone" or "cumulative"
    stage: str
    run: Run
    before: Run  # the same block without this swap
    outcome: str
    saved_us: float | None = None
    interval_us: tuple[float, float] | None = None  # from the far ends of the two times' intervals


def swaps_of(record: Record) -> list[Swap]:
    if record.ablation is None:
        return []
    runs = {run.name: run for run in record.runs}
    before = runs[record.ablation.base]
    swaps = [swap("alone", stage, runs[name], before) for stage, name in record.ablation.alone.items()]
    for stage, name in record.ablation.cumulative.items():
        swaps.append(swap("cumulative", stage, runs[name], before))
        before = runs[name]
    return swaps


def swap(series: str, stage: str, run: Run, before: Run) -> Swap:
    gain, times = speed_up(run, before), compared_times(run, before)
    if gain is None or times is None:
        return Swap(series, stage, run, before, "not compared" if run.verdict == "pass" else run.verdict)
    new, old = times
    outcome = change(gain) if run.timing == before.timing else f"{change(gain)}, as plain calls"
    interval = (old.interval_us[0] - new.interval_us[1], old.interval_us[1] - new.interval_us[0])
    return Swap(series, stage, run, before, outcome, old.median_us - new.median_us, interval)
