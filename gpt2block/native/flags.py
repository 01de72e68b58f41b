"""The flags that a user adds to nvcc's: on `// nvcc:` lines of a source, or through nvcc's own variables."""

import codecs
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpt2block.core.errors import UsageError

DIRECTIVE = re.compile(rb"^[ \t]*//[ \t]*nvcc:(.*)$", re.MULTILINE)
VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
FOLDER, SYSTEM, HEADER, LIBRARIES = "-I", "-isystem=", "-include=", "-L"
SPELLINGS = {  # of the options that take paths
    "--include-path": FOLDER,
    "--system-include": SYSTEM,
    "--pre-include": HEADER,
    "--library-path": LIBRARIES,
    "-isystem": SYSTEM,
    "-include": HEADER,
    "-I": FOLDER,
    "-L": LIBRARIES,
}


def text_of(source: Path) -> bytes:
    return source.read_bytes().removeprefix(codecs.BOM_UTF8)


def in_source(source: Path) -> tuple[str, ...]:
    """Relative paths count from the source's folder."""
    try:
        words = [word for line in DIRECTIVE.findall(text_of(source)) for word in shlex.split(os.fsdecode(line))]
    except ValueError as error:
        raise UsageError(f"The `// nvcc:` line of {source.name} cannot be read: {error}.") from None
    return tuple(normalised(map(os.path.expandvars, words), source.parent))


def in_environment() -> tuple[str, ...]:
    """nvcc reads these by itself. They matter here since they change what it builds."""
    return tuple(normalised((word for name in VARIABLES for word in os.environ.get(name, "").split()), Path()))


def normalised(words: Iterable[str], folder: Path) -> Iterator[str]:
    """Gives each path an option of its own, in one spelling, and makes it absolute."""
    rest = iter(words)
    for word in rest:
        if not (option := next(filter(word.startswith, SPELLINGS), None)):
            yield word
            continue
        for path in (word.removeprefix(option).removeprefix("=") or next(rest, "")).split(","):
            yield f"{SPELLINGS[option]}{(folder / os.path.expanduser(path)).resolve()}"  # noqa: PTH111


def paths(flags: Iterable[str], *options: str) -> list[Path]:
    return [Path(flag.removeprefix(option)) for flag in flags for option in options if flag.startswith(option)]


def for_linker(flags: Iterable[str]) -> Iterator[str]:
    for flag in flags:
        if flag.startswith(LIBRARIES):
            yield from (flag, f"-Xlinker=-rpath={flag.removeprefix(LIBRARIES)}")
        elif flag.startswith("-l") and flag not in ("-lineinfo", "-lto"):
            yield flag
