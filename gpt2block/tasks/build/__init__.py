"""task=build: compiles the kernels that a card would run, and reads their machine code. Needs no GPU."""

import logging
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group

from gpt2block.core.arch import find_arch
from gpt2block.core.errors import UsageError
from gpt2block.core.spec import Spec
from gpt2block.report.terminal.console import Terminal
from gpt2block.results.job import Case, Variant
from gpt2block.results.result import CORRECT, COULD_NOT_RUN, WRONG
from gpt2block.tasks.build.report import render
from gpt2block.tasks.common.config import Config
from gpt2block.tasks.common.hardware import choose_device
from gpt2block.tasks.common.jobs import case_of, model_of
from gpt2block.tasks.common.task import Outcome, Task
from gpt2block.tasks.common.variants import BASE, candidate_of
from gpt2block.user_kernels.files import Choice, explain

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    impl: Choice | None  # None for every implementation that has kernels
    variant: Variant
    spec: Spec
    case: Case


def prepare(config: Config, program: str) -> Build:
    arch = config.gpu.arch
    if arch is None:
        if not (device := choose_device(config.gpu, program)):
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
        causal=case.causal,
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
        return Outcome(COULD_NOT_RUN, faults=(explain(error, list(build.variant.files.values())),))
    terminal.out.print(Group(*render(report)))
    written = {folder / f"{key}.sass": listings for key, listings in report.listings.items()}
    for file, listings in written.items():
        file.write_text("\n".join(f"// {one.kernel}\n{one.text}" for one in listings), encoding="utf-8")
    named = {str(choice) for choice in (build.impl, *build.variant.swaps.values())}
    status = COULD_NOT_RUN if named & report.not_covered.keys() else WRONG if report.faults else CORRECT
    return Outcome(status, written=tuple(written))


TASK = Task(
    summary="compile a card's kernels; needs no GPU",
    config=Config,
    prepare=prepare,
    run=run,
    takes=("context",),
    sweeps=True,
    examples={"task=build gpu=b200": "registers, spills and instructions of every kernel"},
)
