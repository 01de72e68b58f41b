"""The entry point of task=build."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpt2block.build.render import show
from gpt2block.build.report import Listing
from gpt2block.build.survey import survey
from gpt2block.contract import Shape, Spec
from gpt2block.native.nvcc import BuildError
from gpt2block.own.errors import traced
from gpt2block.own.files import KernelFile, shortened

CLEAN, FAULTY, COULD_NOT_BUILD = 0, 1, 2
PIPE_WIDTH = 160  # a log has no width of its own, and 80 columns would fold every kernel's name


def run(
    impl: str | None,
    swaps: Mapping[str, str],
    spec: Spec,
    *,
    batch: int,
    seq: int,
    context: int = 0,
    folder: Path = Path(),
) -> int:
    """Builds `impl`, or every implementation if it is None, prints the table and returns the exit status.

    The machine code of a user's kernels goes into `folder`.
    """
    console = Console() if Console().is_terminal else Console(width=PIPE_WIDTH)
    if spec.arch is None:
        return refuse("task=build compiles for a card, and this is a CPU. Name one, as in task=build gpu=h100.")
    try:
        with console.status(f"Compiling for sm_{spec.arch}"):
            report = survey(impl, swaps, spec, Shape(batch, seq), context)
    except Exception as error:
        files = [name for name in (impl, *swaps.values()) if isinstance(name, KernelFile)]
        if not (in_file := traced(error, files)) and not (files or isinstance(error, BuildError | ValueError)):
            raise
        return refuse(shortened(in_file or str(error), files))
    show(report, console)
    for file in write(report.listings, folder):
        console.print(Text(f"Wrote {file}"), soft_wrap=True)
    if any(refusal.impl in (impl, *swaps.values()) for refusal in report.refusals):
        return COULD_NOT_BUILD
    return FAULTY if report.faults else CLEAN


def write(listings: Sequence[Listing], folder: Path) -> list[Path]:
    texts: dict[Path, list[str]] = {}
    for listing in listings:
        texts.setdefault(folder / f"{listing.key}.sass", []).append(f"// {listing.kernel}\n{listing.text}")
    for file, kernels in texts.items():
        file.write_text("\n".join(kernels), encoding="utf-8")
    return list(texts)


def refuse(message: str) -> int:
    Console(stderr=True).print(Text(message), soft_wrap=True)
    return COULD_NOT_BUILD
