"""Tells whether files have been written to, without reading them."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

Stamps = dict[Path, tuple[int, int, int]]


def stamps(files: Iterable[Path]) -> Stamps:
    """Of those that exist. A program can set a file's time of modification back, but not its time of change."""
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            found[file] = status.st_ino, status.st_size, status.st_ctime_ns
    return found
