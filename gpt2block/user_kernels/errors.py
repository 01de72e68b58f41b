"""Puts an exception into words, with the line of a user's Python file that it comes from."""

import linecache
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from gpt2block.core.errors import UsageError
from gpt2block.user_kernels.files import KernelFile, shortened

FRAMES_SHOWN = 4


def explain(error: Exception, files: Sequence[KernelFile] = ()) -> str:
    """Our own errors explain themselves. Any other needs its type and its place."""
    if in_file := traced(error, files):
        return shortened(in_file, files)
    text = shortened(str(error).strip(), files)
    if isinstance(error, UsageError):
        return text
    frames = traceback.extract_tb(error.__traceback__)[-FRAMES_SHOWN:]
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {places}: {text}"


def traced(error: BaseException, files: Iterable[KernelFile]) -> str | None:
    """The innermost of the user's lines, with the error raised there. None if the files had no part in it."""
    by_path, found = {str(file.path): file for file in files}, None
    for link in causes(error):
        for path, line in places(link, by_path):
            text = getattr(link, "error_message", None) or getattr(link, "msg", None) or str(link)
            found = f"{by_path[path]}:{line}: {type(link).__name__}: {str(text).strip()}"
            found += f"\n    {linecache.getline(path, line).strip()}"
    return found


def causes(error: BaseException | None) -> Iterator[BaseException]:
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
