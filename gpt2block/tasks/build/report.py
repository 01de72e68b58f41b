"""What a build found, what counts as a fault, and its table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpt2block.core.arch import find_arch
from gpt2block.core.family import STAGES
from gpt2block.core.spec import Spec
from gpt2block.native.sass import CompiledKernel, Listing
from gpt2block.report.terminal.table import grid_of

KB = 1024
OPCODES_SHOWN = 8


class KernelRow(NamedTuple):
    impl: str
    stages: tuple[str, ...]
    kernel: CompiledKernel


@dataclass(frozen=True)
class BuildReport:
    spec: Spec
    rows: tuple[KernelRow, ...]
    not_covered: Mapping[str, Mapping[str, str]]  # the reasons, by implementation and stage
    listings: Mapping[str, Sequence[Listing]]  # of a user's kernels, by the stage that its file runs or `block`

    @property
    def shared_limit(self) -> int:
        """The most shared memory that the card gives one CTA."""
        return find_arch(self.spec.arch).shared_kb * KB

    @property
    def faults(self) -> list[str]:
        return [f"{row.impl}'s {row.kernel.name} {fault}" for row in self.rows for fault in self.faults_of(row.kernel)]

    def faults_of(self, kernel: CompiledKernel) -> list[str]:
        faults = []
        if kernel.spilled:
            faults.append(f"spills {kernel.spilled} bytes per thread. Give each thread a smaller share of the tile.")
        if kernel.shared > self.shared_limit:
            faults.append(
                f"needs {kernel.shared:,} bytes of shared memory, and sm_{self.spec.arch} allows "
                f"{self.shared_limit:,}. Use a smaller tile or fewer stages."
            )
        if kernel.serialised:
            faults.append('has its wgmma serialised: ptxas reports a "Potential Performance Loss".')
        return faults


def render(report: BuildReport) -> Iterator[RenderableType]:
    if report.rows:
        yield Text(f"Compiled for sm_{report.spec.arch} in {report.spec.precision}, not run", "bold")
        yield table(report)
    for listing in chain.from_iterable(report.listings.values()):
        commonest = ", ".join(f"{count} {opcode}" for opcode, count in listing.opcodes[:OPCODES_SHOWN])
        total = sum(count for _, count in listing.opcodes)
        yield Text(f"{listing.kernel} has {total:,} instructions, among them {commonest}.")
    for impl, reasons in report.not_covered.items():
        reason, *_ = reasons.values()  # one is enough: the rest tend to differ only in the stage's name
        yield Text(f"Not covered by {impl} ({listed(reasons)}): {reason}", "yellow")
    yield from (Text(f"Fault: {fault}", "red") for fault in report.faults)
    if report.rows and not report.faults:
        fits = f"No kernel spills, and all fit the card's {report.shared_limit // KB} KB of shared memory"
        unknown = any(row.kernel.dynamic_shared is None for row in report.rows)
        yield Text(f"{fits}, without what + ? adds at launch." if unknown else f"{fits}.", "green")
    if not report.rows and not report.not_covered:
        yield Text("Nothing to build: these stages have no CUDA or Triton kernels of their own. Try impl=cuda.")


def table(report: BuildReport) -> Table:
    columns = "impl", "stage", "kernel", "registers", "shared", "spills", "instruction"
    kernels = grid_of(columns, left=("impl", "stage", "kernel", "instruction"), wrapping=("stage", "kernel"))
    kernels.columns[2].overflow = "fold"
    for impl, stages, kernel in report.rows:
        shared = f"{kernel.shared / KB:.1f} KB" + (" + ?" if kernel.dynamic_shared is None else "")
        cells = impl, listed(stages), kernel.name, str(kernel.registers), shared, f"{kernel.spilled} B"
        kernels.add_row(*map(Text, cells), kernel.instruction, style="red" if report.faults_of(kernel) else None)
    return kernels


def listed(stages: Collection[str]) -> str:
    return "whole block" if len(stages) == len(STAGES) else ", ".join(stages)
