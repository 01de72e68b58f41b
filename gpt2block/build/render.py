"""Prints a build's report. Names go in as Text, so that brackets in one are never read as markup."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpt2block.build.report import KB, Kernel, Report
from gpt2block.contract import STAGES

OPCODES_SHOWN = 8


def show(report: Report, console: Console) -> None:
    spec = report.spec
    precision = spec.dtype if spec.matmul == spec.dtype else f"{spec.dtype} with matmul={spec.matmul}"
    if report.rows:
        console.print(Text(f"Compiled for sm_{spec.arch} in {precision}, not run", "bold"))
        console.print(table(report))
    for listing in report.listings:
        commonest = ", ".join(f"{count} {opcode}" for opcode, count in listing.opcodes[:OPCODES_SHOWN])
        total = sum(count for _, count in listing.opcodes)
        console.print(Text(f"{listing.kernel} has {total:,} instructions, among them {commonest}."))
    for impl, refusals in groupby(report.refusals, key=lambda refusal: refusal.impl):
        first, *others = refusals  # one reason is enough: the rest tend to differ only in the stage's name
        stages = listed([stage for refusal in (first, *others) for stage in refusal.stages])
        console.print(Text(f"Not covered by {impl} ({stages}): {first.reason}", "yellow"))
    for fault in report.faults:
        console.print(Text(f"Fault: {fault}", "red"))
    if report.rows and not report.faults:
        limit = report.shared_limit // KB
        unknown = ", without what + ? adds at launch" * any(row.kernel.dynamic_shared is None for row in report.rows)
        console.print(Text(f"No kernel spills, and all fit the card's {limit} KB of shared memory{unknown}.", "green"))
    if not report.rows and not report.refusals:
        console.print("Nothing to build: these stages have no CUDA or Triton kernels of their own. Try impl=cuda.")


def table(report: Report) -> Table:
    kernels = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    kernels.add_column("impl", no_wrap=True)
    kernels.add_column("stage")
    kernels.add_column("kernel", overflow="fold")
    for heading in ("registers", "shared", "spills"):
        kernels.add_column(heading, justify="right", no_wrap=True)
    kernels.add_column("instruction", no_wrap=True)
    for row in report.rows:
        kernel = row.kernel
        cells = (row.impl, listed(row.stages), kernel.name, str(kernel.registers), shared(kernel))
        kernels.add_row(
            *map(Text, (*cells, f"{kernel.spilled} B", kernel.instruction)),
            style="red" if report.faults_of(kernel) else None,
        )
    return kernels


def shared(kernel: Kernel) -> str:
    return f"{kernel.shared / KB:.1f} KB" + (" + ?" if kernel.dynamic_shared is None else "")


def listed(stages: Sequence[str]) -> str:
    return "whole block" if len(stages) == len(STAGES) else ", ".join(stages)
