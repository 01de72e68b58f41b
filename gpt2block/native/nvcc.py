"""Compiles CUDA sources into shared libraries, without PyTorch's headers, and caches them by content.

Every file enters the cache by an atomic rename, so a build that is killed half way leaves nothing that a later
one would trust. A lock per file makes processes that want the same one build it once.

A user adds flags on `// nvcc:` lines of a source, or through nvcc's own variables.
"""

import codecs
import errno
import hashlib
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

from gpt2block.core.arch import nvcc_target
from gpt2block.core.errors import UsageError
from gpt2block.core.impl import CudaUnit
from gpt2block.native import guard, toolchain, tools
from gpt2block.native.toolchain import version

log = logging.getLogger(__name__)

INCLUDE = Path(__file__).parent / "include"
FLAGS = ("-O3", "-std=c++17", "-lineinfo", "-Xcompiler=-fPIC,-fno-gnu-unique", "-Xptxas=-v")
INCLUDE_LINE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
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

# Told of each build before it starts, so that a supervisor can allow for it.
on_build: ContextVar[Callable[[str], None]] = ContextVar("on_build", default=log.info)


def flags_of(unit: CudaUnit) -> tuple[str, ...]:
    target = nvcc_target(unit.arch)
    macros = (f"-D{define}" for define in unit.defines)
    return (*FLAGS, f"-gencode=arch=compute_{target},code=sm_{target}", *source_flags(unit.source), *macros)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpt2block"
    return Path(os.environ.get("GPT2BLOCK_CACHE") or default)


def wheel_libraries(compiler: Path | None = None) -> str:
    """The linker flag that NVIDIA's wheels need. The toolkit's nvcc finds its own."""
    return f"-L{(compiler or tools.find_nvcc()).parent.parent / 'lib'}"


def build(units: Sequence[CudaUnit]) -> Path:
    """The shared library made of `units`, to be run on this machine."""
    compiler = tools.find_nvcc(units[0].arch, to_run=True)
    library = cache_folder() / f"{units[0].source.stem}-{digest(object_path(unit).name.encode() for unit in units)}.so"
    if not is_built(library):
        objects = map(str, compile_all(units))
        linked = linker_flags(flag for unit in units for flag in source_flags(unit.source))
        produce(library, ["-shared", "-Xlinker=-Bsymbolic", wheel_libraries(compiler), *objects, *linked], compiler)
    return library


def compile_all(units: Sequence[CudaUnit]) -> list[Path]:
    """An object file for each unit, compiled in parallel. `report` gives what ptxas said about one."""
    objects = [object_path(unit) for unit in units]
    missing = {path: unit for path, unit in zip(objects, units, strict=True) if not is_built(path)}
    if missing:
        sources = ", ".join(dict.fromkeys(unit.source.name for unit in missing.values()))
        on_build.get()(f"Building {sources} with nvcc")
        # The group is killed first, so that after Ctrl-C or an error the pool has no compiler to wait for.
        with ThreadPoolExecutor(os.cpu_count()) as pool, guard.killing() as group:

            def compile_one(path: Path, unit: CudaUnit) -> None:
                arguments = ["-c", *flags_of(unit), f"-I{INCLUDE}", str(unit.source)]
                produce_in(group, path, arguments, tools.find_nvcc(unit.arch))
                if object_path(unit) != path:  # nvcc may have read either version
                    path.unlink(missing_ok=True)
                    raise UsageError(f"{unit.source.name} or a header was saved while it was compiled. Run it again.")

            list(pool.map(compile_one, missing, missing.values()))
    return objects


def report(compiled: Path) -> str:
    return compiled.with_suffix(".log").read_text(encoding="utf-8")


def is_built(target: Path) -> bool:
    """A cleaner may have taken an object's log, and a crash of the machine can leave an empty file."""
    try:
        return target.stat().st_size > 0 and (target.suffix != ".o" or target.with_suffix(".log").exists())
    except OSError:
        return False


def object_path(unit: CudaUnit) -> Path:
    contents = [path.read_bytes() for path in dependencies(unit.source)]
    settings = [text.encode() for text in (version(tools.find_nvcc(unit.arch)), *flags_of(unit), *environment_flags())]
    return cache_folder() / f"{unit.source.stem}-{digest(contents + settings)}.o"


def dependencies(source: Path) -> list[Path]:
    """`source` and every header that it includes, directly or not, other than the compiler's own."""
    added = (*source_flags(source), *environment_flags())
    folders = [*paths_in(added, FOLDER, SYSTEM), INCLUDE]
    found = [source.resolve(), *filter(Path.is_file, paths_in(added, HEADER))]
    tried = set(found)
    for path in found:
        for name in INCLUDE_LINE.findall(text_of(path)):
            for place in (folder / os.fsdecode(name) for folder in (path.parent, *folders)):
                if place not in tried and place.is_file() and (header := place.resolve()) not in found:
                    found.append(header)  # every match, whichever of them the compiler prefers
                tried.add(place)
    return found


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:20]


def produce(target: Path, arguments: Sequence[str], compiler: Path | None = None) -> None:
    """Has nvcc write `target`, with its messages beside it, unless it is already there."""
    with guard.killing() as group:
        produce_in(group, target, arguments, compiler or tools.find_nvcc(to_run=True))


def produce_in(group: int, target: Path, arguments: Sequence[str], compiler: Path) -> None:
    """nvcc and its children join the process group `group`."""
    if is_built(target):
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            if is_built(target):
                return
            draft, messages = Path(scratch) / target.name, Path(scratch) / "messages"
            done = tools.run(compiler, *arguments, "-o", draft, group=group)
            if done.status:
                raise failure(done.output)
            messages.write_text(done.output, encoding="utf-8")
            messages.replace(target.with_suffix(".log"))
            draft.replace(target)
    except OSError as error:
        found = f"The build cache {target.parent} cannot be written ({error.strerror})."
        raise tools.ToolError(f"{found} Name another folder in GPT2BLOCK_CACHE.") from error


def failure(output: str) -> tools.ToolError:
    if os.strerror(errno.ENOSPC) in output:
        folders = f"{cache_folder()} or {tempfile.gettempdir()}"
        return tools.ToolError(f"nvcc has no space left in {folders}. Free some, or set GPT2BLOCK_CACHE or TMPDIR.")
    return tools.ToolError(toolchain.host_compiler_fault(output) or f"nvcc failed:\n{output.strip()}")


def text_of(source: Path) -> bytes:
    return source.read_bytes().removeprefix(codecs.BOM_UTF8)


def source_flags(source: Path) -> tuple[str, ...]:
    """Relative paths count from the source's folder."""
    try:
        words = [word for line in DIRECTIVE.findall(text_of(source)) for word in shlex.split(os.fsdecode(line))]
    except ValueError as error:
        raise UsageError(f"The `// nvcc:` line of {source.name} cannot be read: {error}.") from None
    return tuple(normalised(map(os.path.expandvars, words), source.parent))


def environment_flags() -> tuple[str, ...]:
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


def paths_in(flags: Iterable[str], *options: str) -> list[Path]:
    return [Path(flag.removeprefix(option)) for flag in flags for option in options if flag.startswith(option)]


def linker_flags(flags: Iterable[str]) -> Iterator[str]:
    for flag in flags:
        if flag.startswith(LIBRARIES):
            yield from (flag, f"-Xlinker=-rpath={flag.removeprefix(LIBRARIES)}")
        elif flag.startswith("-l") and flag not in ("-lineinfo", "-lto"):
            yield flag
