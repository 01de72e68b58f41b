"""What each swap of an ablation buys the whole block."""

from dataclasses import dataclass

from gpt2block.report.format import change
from gpt2block.report.load import LabelledResult
from gpt2block.results.run import Run
from gpt2block.results.stats import speed_up


@dataclass(frozen=True)
class Swap:
    series: str  # "alone" or "cumulative"
    stage: str
    run: Run
    before: Run  # the same block without this swap
    outcome: str
    saved_us: float | None = None
    interval_us: tuple[float, float] | None = None


def swaps_of(result: LabelledResult) -> list[Swap]:
    if result.ablation is None:
        return []
    runs = {run.name: run for run in result.runs}
    before = runs[result.ablation.base]
    swaps = [swap("alone", stage, runs[name], before) for stage, name in result.ablation.alone.items()]
    for stage, name in result.ablation.cumulative.items():
        swaps.append(swap("cumulative", stage, runs[name], before))
        before = runs[name]
    return swaps


def swap(series: str, stage: str, run: Run, before: Run) -> Swap:
    if not (gain := speed_up(run, before)):
        return Swap(series, stage, run, before, "not compared" if run.verdict == "pass" else run.verdict)
    outcome = change(gain) if run.timing == before.timing else f"{change(gain)}, as plain calls"
    return Swap(series, stage, run, before, outcome, gain.saved_us, gain.saved_interval_us)
