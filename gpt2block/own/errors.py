"""Finds the line of a user's Python file that an exception comes from."""

import linecache
import traceback
from collections.abc import Collection, Iterable, Iterator

from gpt2block.own.files import KernelFile


def traced(error: BaseException, files: Iterable[KernelFile]) -> str | None:
    """The innermost of the user's lines, with the error raised there. None if the files had no part in it."""
    by_path, found = {str(file.path): file for file in files}, None
    for link in chain(error):
        for path, line in places(link, by_path):
            text = getattr(link, "error_message", None) or getattr(link, "msg", None) or str(link)
            found = f"{by_path[path]}:{line}: {type(link).__name__}: {str(text).strip()}"
            found += f"\n    {linecache.getline(path, line).strip()}"
    return found


def chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def places(error: BaseException, paths: Collection[str]) -> Iterator[tuple[str, int]]:
    """From the outermost in."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename in paths and frame.lineno:
            yield frame.filename, frame.lineno
    if isinstance(error, SyntaxError) and error.filename in paths and error.lineno:
        yield str(error.filename), error.lineno
    # Triton's compiler counts lines from the kernel's `def`, and does not name the file.
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", None)
    if isinstance(source, str) and line:
        for path in paths:
            lines = [text.strip() for text in linecache.getlines(path)]
            if (head := source.partition("\n")[0].strip()) in lines:
                yield path, lines.index(head) + line
