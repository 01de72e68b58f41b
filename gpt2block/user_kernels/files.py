"""A user's kernel file: finding it, fixing its version, and pointing an error at its lines. Runs none of its code."""

import ast
import hashlib
import linecache
import os
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2block.core import registry
from gpt2block.core.errors import UsageError
from gpt2block.core.family import BLOCK, FUSIONS
from gpt2block.native import nvcc
from gpt2block.user_kernels.sources import imported_packages, python_sources

SUFFIXES = (".py", ".cu")
EXPANDED = '$`"\\'  # nvcc hands paths to a shell, inside double quotes
FRAMES_SHOWN = 4
REPLAYED_OUTPUT = "output of CUDAGraphs that has been overwritten"  # in PyTorch's error
OWN_GRAPHS = (
    "A kernel must return a new tensor, and torch.compile's own CUDA graphs reuse their outputs. The timer makes a "
    'graph anyway, so leave mode="reduce-overhead" out, or use mode="max-autotune-no-cudagraphs".'
)


@dataclass(frozen=True)
class KernelFile:
    name: str  # safe to share: never an absolute path
    path: Path
    whole_block: bool  # it runs the whole block, not single stages
    sha256: str
    version: str  # of the file and its headers or helpers, so that what is timed is what was verified

    def __str__(self) -> str:
        return self.name


Choice = str | KernelFile  # an implementation's name, or a user's file


def choose(key: str, value: Choice | os.PathLike[str]) -> Choice:
    """What the user's `key=value` stands for."""
    if isinstance(value, KernelFile):
        return value
    if is_path(value) or key in FUSIONS:
        return locate(key, value)
    registry.require(key, str(value))
    return str(value)


def is_path(name: object) -> bool:
    return isinstance(name, os.PathLike) or "/" in str(name) or str(name).lower().endswith(SUFFIXES)


def locate(key: str, name: str | os.PathLike[str]) -> KernelFile:
    """The file of `key=name`."""
    typed = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    whole = key in ("impl", BLOCK)
    starter = f"task=new stage={BLOCK if whole else key} lang=triton out=DIR writes one to start from."
    if typed.suffix not in SUFFIXES:
        raise UsageError(f"{key}={name} is not a .py or .cu file. {starter}")
    try:
        path = typed.resolve()
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        version = version_of(path)
    except FileNotFoundError:
        raise UsageError(f"{key}={name} does not exist. A relative path starts from {Path.cwd()}. {starter}") from None
    except OSError as error:
        raise UsageError(f"{key}={name} cannot be read ({error.strerror}). Name a readable file.") from error
    if path.suffix == ".cu" and set(EXPANDED) & set(str(path)):
        raise UsageError(f"nvcc cannot compile {path}, since its path has one of {' '.join(EXPANDED)}. Rename it.")
    shown = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
    return KernelFile(shown, path, whole_block=whole, sha256=sha256, version=version)


def version_of(path: Path) -> str:
    if path.suffix == ".cu":
        return nvcc.digest(part.read_bytes() for part in nvcc.dependencies(path))
    return nvcc.digest(python_sources(path).values())


def is_unchanged(file: KernelFile) -> bool:
    """A pickled block may have a version that covers its Python file alone."""
    return file.path.is_file() and file.version in (version_of(file.path), nvcc.digest([file.path.read_bytes()]))


def imports_triton(source: bytes) -> bool:
    """Raises what `ast.parse` does."""
    ast.parse(source)
    return "triton" in imported_packages(source)


def shortened(text: str, files: Iterable[KernelFile]) -> str:
    """A tool's message, with paths as the files' names give them."""
    for file in files:
        text = text.replace(str(file.path), file.name)
        if file.path.parent.name:
            text = text.replace(f"{file.path.parent}/", file.name.removesuffix(file.path.name))
    return text


def explain(error: Exception, files: Sequence[KernelFile] = ()) -> str:
    """With the notes that were added to it, a line each."""
    cause = OWN_GRAPHS if REPLAYED_OUTPUT in str(error) else described(error, files)
    return "\n  ".join([cause, *getattr(error, "__notes__", ())])


def described(error: Exception, files: Sequence[KernelFile]) -> str:
    """Our own errors explain themselves. Any other needs its type and its place."""
    if in_file := traced(error, files):
        return shortened(in_file, files)
    text = shortened(str(error).strip(), files)
    if isinstance(error, UsageError):
        return text
    frames = traceback.extract_tb(error.__traceback__)[-FRAMES_SHOWN:]
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {places}: {text}"


def traced(error: BaseException | None, files: Iterable[KernelFile]) -> str | None:
    """The innermost of the user's lines, with the error raised there. None if the files had no part in it."""
    by_path = {str(file.path): file for file in files}
    found = None
    while error:
        for path, line in places(error, by_path):
            text = getattr(error, "error_message", None) or getattr(error, "msg", None) or str(error)
            found = f"{by_path[path]}:{line}: {type(error).__name__}: {str(text).strip()}"
            found += f"\n    {linecache.getline(path, line).strip()}"
        error = error.__cause__
    return found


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
