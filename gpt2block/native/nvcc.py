"""Compiles CUDA sources into shared libraries, without PyTorch's headers, and caches them by content.

Every file enters the cache by an atomic rename, so a build that is killed half way leaves nothing that a later
one would trust. A lock per file makes processes that want the same one build it once.
"""

import functools
import hashlib
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from gpt2block.native import flags

log = logging.getLogger(__name__)

INCLUDE = Path(__file__).parent / "include"
USUAL_NVCC = Path("/usr/local/cuda/bin/nvcc")
FLAGS = ("-O3", "-std=c++17", "-lineinfo", "-Xcompiler=-fPIC,-fno-gnu-unique", "-Xptxas=-v")
INCLUDE_LINE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class BuildError(RuntimeError):
    """nvcc is missing or rejected a source. The message holds the compiler's own."""


@dataclass(frozen=True)
class Unit:
    """One source file, compiled one way."""

    source: Path
    arch: int
    defines: tuple[str, ...] = ()  # NAME=VALUE

    @property
    def flags(self) -> tuple[str, ...]:
        target = own_target(self.arch)
        macros = (f"-D{define}" for define in self.defines)
        return (*FLAGS, f"-gencode=arch=compute_{target},code=sm_{target}", *flags.in_source(self.source), *macros)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpt2block"
    return Path(os.environ.get("GPT2BLOCK_CACHE") or default)


def find_nvcc() -> Path:
    """nvcc from CUDA_HOME, else PATH, else NVIDIA's wheels, else the toolkit's usual place."""
    wheels = importlib.util.find_spec("nvidia")
    candidates = [
        *([Path(home) / "bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []),
        *([Path(found)] if (found := shutil.which("nvcc")) else []),
        *(Path(root) / "cu13/bin/nvcc" for root in (wheels and wheels.submodule_search_locations) or []),
        USUAL_NVCC,
    ]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise BuildError(
        "The CUDA kernels need nvcc, and there is none in CUDA_HOME or on PATH. Install the CUDA toolkit, or "
        "gpt2block's `nvcc` extra (in a checkout: pip install '.[nvcc]'), or use impl=libs, which needs no compiler."
    )


@functools.cache
def version(nvcc: Path) -> str:
    return subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout


def build(units: Sequence[Unit]) -> Path:
    """The shared library made of `units`."""
    objects = compile_all(units)
    library = cache_folder() / f"{units[0].source.stem}-{digest(path.name.encode() for path in objects)}.so"
    wheel_libraries = find_nvcc().parent.parent / "lib"  # the toolkit's nvcc finds its own
    linked = flags.for_linker(flag for unit in units for flag in flags.in_source(unit.source))
    produce(library, ["-shared", "-Xlinker=-Bsymbolic", f"-L{wheel_libraries}", *map(str, objects), *linked])
    return library


def compile_all(units: Sequence[Unit]) -> list[Path]:
    """An object file for each unit, compiled in parallel. `report` gives what ptxas said about one."""
    objects = [object_path(unit) for unit in units]
    missing = {path: unit for path, unit in zip(objects, units, strict=True) if not path.exists()}
    if missing:
        log.info("Building %s with nvcc", ", ".join(dict.fromkeys(unit.source.name for unit in missing.values())))
        commands = [["-c", *unit.flags, f"-I{INCLUDE}", str(unit.source)] for unit in missing.values()]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(produce, missing, commands))
    return objects


def report(compiled: Path) -> str:
    return compiled.with_suffix(".log").read_text()


def own_target(arch: int) -> str:
    """What follows `sm_`, with the instructions that only that card has."""
    return f"{arch}a" if arch in (90, 100) else str(arch)


def object_path(unit: Unit) -> Path:
    contents = [path.read_bytes() for path in dependencies(unit.source)]
    settings = [text.encode() for text in (version(find_nvcc()), *unit.flags, *flags.in_environment())]
    return cache_folder() / f"{unit.source.stem}-{digest(contents + settings)}.o"


def dependencies(source: Path) -> list[Path]:
    """`source` and every header that it includes, directly or not, other than the compiler's own."""
    added = (*flags.in_source(source), *flags.in_environment())
    folders = [*flags.paths(added, flags.FOLDER, flags.SYSTEM), INCLUDE]
    found = [source.resolve(), *filter(Path.is_file, flags.paths(added, flags.HEADER))]
    tried = set(found)
    for path in found:
        for name in INCLUDE_LINE.findall(flags.text_of(path)):
            for place in (folder / os.fsdecode(name) for folder in (path.parent, *folders)):
                if place not in tried and place.is_file() and (header := place.resolve()) not in found:
                    found.append(header)  # every match, whichever of them the compiler prefers
                tried.add(place)
    return found


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:20]


def produce(target: Path, arguments: Sequence[str]) -> None:
    """Has nvcc write `target`, with its messages beside it, unless it is already there."""
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        if target.exists():
            return
        draft = Path(scratch) / target.name
        command = [str(find_nvcc()), *arguments, "-o", str(draft)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        messages = done.stdout.decode(errors="replace")
        if done.returncode:
            raise BuildError(f"nvcc failed:\n{messages.strip()}")
        target.with_suffix(".log").write_text(messages)
        draft.replace(target)
