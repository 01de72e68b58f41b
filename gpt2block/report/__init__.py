"""Turns `result.json` files into a page, charts and CSV. Needs neither a GPU nor PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from gpt2block.report import compare
from gpt2block.report.load import load

__all__ = ["comparisons", "write"]


def write(runs: Sequence[Path], out: Path) -> Path:
    """Reports on every result in or under `runs`, and gives the page's path. Bad input raises `ValueError`."""
    from gpt2block.report.page import publish  # matplotlib is slow to import

    records = load(runs)
    try:
        return publish(records, out)
    except OSError as error:
        raise ValueError(f"{out} cannot be written ({error.strerror}). Name another folder in out=.") from error


def comparisons(runs: Sequence[Path]) -> list[str]:
    """Where results share a case, says whether each later one is faster than the first, slower, or no change."""
    records = load(runs)
    lines = compare.comparisons(records)
    if not lines and len(runs) == len(records) == 2:
        return [compare.mismatch(*records)]
    return lines
