"""Makes one file of a CUDA source and the project's headers that it includes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

INCLUDE_LINE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
CONDITIONAL = re.compile(r"\s*#\s*(if|endif)")


def bundle(source: Path, folders: Sequence[Path] = ()) -> str:
    """A header is looked for beside the file that includes it, and then in `folders`. Any other stays an #include."""
    return re.sub(r"\n{3,}", "\n\n", "\n".join(inlined(source.resolve(), folders, set()))) + "\n"


def inlined(file: Path, folders: Sequence[Path], seen: set[Path]) -> Iterator[str]:
    """The lines of `file`, with each header in the place of its first #include."""
    seen.add(file)
    depth = 0
    for line in file.read_text(encoding="utf-8").splitlines():
        if conditional := CONDITIONAL.match(line):
            depth += 1 if conditional[1] == "if" else -1
        if not (header := header_in(line, [file.parent, *folders])):
            if line.strip() != "#pragma once":
                yield line
        elif depth:
            raise ValueError(f"{file.name} includes {header.name} under an #if, which one file cannot. Move it out.")
        elif header not in seen:
            yield f"\n// ==== {header.parent.name}/{header.name} ===="
            yield from inlined(header, folders, seen)
            yield f"// ==== end of {header.name} ====\n"


def header_in(line: str, folders: Sequence[Path]) -> Path | None:
    found = INCLUDE_LINE.match(line)
    places = [folder / found[1] for folder in folders] if found else []
    return next((place.resolve() for place in places if place.is_file()), None)
