"""From an entry's findings to its run in `result.json`."""

from dataclasses import dataclass, replace

from gpt2block import roofline
from gpt2block.contract import STEPS
from gpt2block.leetgpu.hearing import Entry, Hearing, Margin
from gpt2block.result import Check, Rates, Run


@dataclass(frozen=True)
class Ruling(Run):
    """Its `check` is the worst of the challenge's own cases, as a share of the allowance."""

    cases: tuple[Margin, ...] = ()
    seeds: int = 1
    sha256: str = ""
    target: str | None = None


def ruling(hearing: Hearing, entry: Entry) -> Ruling:
    margins = tuple(hearing.margins(entry).values())
    worst = max((m for m in margins if m.decides), key=lambda margin: (margin.crashed, margin.severity()))
    run = Ruling(
        entry.name,
        "pass" if worst.passed else "error" if worst.crashed else "fail",
        None if worst.passed else account(worst),
        check=None if worst.crashed else Check(worst.trial, "element", worst.share, 1, worst.where),
        cases=margins,
        seeds=len(hearing.seeds_of(entry)),
        sha256=entry.sha256,
        target=entry.target,
    )
    timed = hearing.findings[entry.name].get(hearing.timed.name)
    if not timed or not (timing := timed.timing):
        return run
    job, us = hearing.job, timing.time.median_us
    work = roofline.work(STEPS, job.case, job.model.architecture)
    return replace(
        run,
        timing="stream" if job.card else "cpu",
        time=timing.time,
        plain_call=timing.plain_call,
        rates=Rates(work.flops / us / 1e6, work.bytes / us / 1e3, None, None),  # the operands' type is not known
        sm_clock_mhz=timing.sm_clock_mhz,
    )


def account(margin: Margin) -> str:
    return f"{margin.trial}: {margin.where.rstrip('.')}."
