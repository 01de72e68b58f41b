"""Asks for a report: on task=report, and after a profiled run or a sweep."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpt2block import report
from gpt2block.cli import folders
from gpt2block.job import Refusal


def on_request(runs: Sequence[str], out: str | None, console: Console) -> None:
    paths = [Path(run).expanduser() for run in runs]
    lines = report.comparisons(paths)  # refuses bad input before there is a folder
    try:
        folder = Path(out).expanduser() if out else folders.new_folder()
    except OSError as error:
        raise Refusal(f"{folders.RUNS} cannot be written ({error.strerror}). Name a folder in out=.") from error
    for line in lines:
        console.print(Text(line), soft_wrap=True)
    try:
        write(paths, folder, console)
    finally:
        if not out:
            with contextlib.suppress(OSError):  # it holds the report
                folder.rmdir()


def write(runs: Sequence[Path], folder: Path, console: Console) -> None:
    console.print(Text(f"Wrote {report.write(runs, folder)}"), soft_wrap=True)
