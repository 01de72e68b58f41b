"""The entry point of task=build."""

from collections.abc import Mapping

from rich.console import Console
from rich.text import Text

from gpt2block.build.render import show
from gpt2block.build.survey import survey
from gpt2block.contract import Shape, Spec
from gpt2block.native.nvcc import BuildError

CLEAN, FAULTY, COULD_NOT_BUILD = 0, 1, 2
PIPE_WIDTH = 160  # a log has no width of its own, and 80 columns would fold every kernel's name


def run(impl: str | None, swaps: Mapping[str, str], spec: Spec, *, batch: int, seq: int) -> int:
    """Builds `impl`, or every implementation if it is None, prints the table and returns the exit status."""
    console = Console() if Console().is_terminal else Console(width=PIPE_WIDTH)
    if spec.arch is None:
        return refuse("task=build compiles for a card, and this is a CPU. Name one, as in task=build gpu=h100.")
    try:
        with console.status(f"Compiling for sm_{spec.arch}"):
            report = survey(impl, swaps, spec, Shape(batch, seq))
    except (BuildError, ValueError) as error:
        return refuse(str(error))
    show(report, console)
    if any(refusal.impl in (impl, *swaps.values()) for refusal in report.refusals):
        return COULD_NOT_BUILD
    return FAULTY if report.faults else CLEAN


def refuse(message: str) -> int:
    Console(stderr=True).print(Text(message), soft_wrap=True)
    return COULD_NOT_BUILD
