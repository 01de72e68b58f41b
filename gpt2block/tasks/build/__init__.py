"""task=build: compiles the kernels that a card would run, and shows what their machine code needs. Needs no GPU."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpt2block.core.arch import find_arch
from gpt2block.core.errors import UsageError
from gpt2block.core.family import STAGES
from gpt2block.core.spec import Spec
from gpt2block.native.sass import CompiledKernel, Listing
from gpt2block.native.toolchain import machine_fault
from gpt2block.report.terminal.console import Terminal
from gpt2block.report.terminal.table import grid_of
from gpt2block.results.job import Case, Variant
from gpt2block.results.result import CORRECT, COULD_NOT_RUN
from gpt2block.tasks.common.jobs import case_of, choose_device, model_of
from gpt2block.tasks.common.task import Config, Outcome, Task
from gpt2block.tasks.common.variants import BASE, candidate_of
from gpt2block.user_kernels.files import Choice, explain

log = logging.getLogger(__name__)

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
    listings: Mapping[
        str, Sequence[Listing]
    ]  # of a user's kernels, by the stage or fusion that a file runs, or `block`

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
    return "whole block" if set(stages) == set(STAGES) else ", ".join(stages)


@dataclass(frozen=True)
class Build:
    impl: Choice | None  # None for every implementation that has kernels
    variant: Variant
    spec: Spec
    case: Case


def prepare(config: Config) -> Build:
    arch = config.gpu.arch
    if arch is None:
        if not (device := choose_device(config.gpu)):
            raise UsageError("task=build compiles for a GPU, and none is named or present. Add one, as in gpu=h100.")
        arch = device.arch
    find_arch(arch)
    variant = candidate_of(config, default_impl="")
    case = case_of(config, on_gpu=True)
    model = model_of(config, needs_weights=False)
    spec = Spec(
        **vars(model.hparams),
        family=model.family,
        precision=case.precision,
        **case.settings,
        arch=arch,
        launch=variant.launch,
        params=variant.params,
    )
    impl = variant.impl or (BASE if variant.files else None)  # BASE has no kernels
    return Build(impl=impl, variant=variant, spec=spec, case=case)


def run(build: Build, folder: Path, terminal: Terminal) -> Outcome:
    """The machine code of a user's kernels goes into `folder`."""
    from gpt2block.tasks.build.survey import survey  # imports PyTorch

    try:
        with terminal.progress():
            log.info("Compiling for sm_%d", build.spec.arch)
            report = survey(build.impl, build.variant.swaps, build.spec, build.case)
    except Exception as error:  # a user's file can raise any, and so can Triton's passes
        fault = machine_fault(error) or explain(error, list(build.variant.files.values()))
        return Outcome(COULD_NOT_RUN, faults=(fault,))
    terminal.out.print(Group(*render(report)))
    written = {folder / f"{key}.sass": listings for key, listings in report.listings.items()}
    for file, listings in written.items():
        file.write_text("\n".join(f"// {one.kernel}\n{one.text}" for one in listings), encoding="utf-8")
    named = {str(choice) for choice in (build.impl, *build.variant.swaps.values())}
    status = COULD_NOT_RUN if named & report.not_covered.keys() or report.faults else CORRECT
    return Outcome(status, written=tuple(written))


TASK = Task(
    summary="compile a card's kernels; needs no GPU",
    config=Config,
    prepare=prepare,
    run=run,
    takes=("context", "page_size", "kv_dtype", "weights"),
    sweeps=True,
    examples={"task=build gpu=b200": "registers, spills and instructions of every kernel"},
)
