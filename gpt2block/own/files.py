"""Finds a user's kernel file and fixes its version. Runs none of its code, and does not import PyTorch."""

import ast
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from gpt2block.native import nvcc

SUFFIXES = (".py", ".cu")
BLOCK = "block"
EXPANDED = '$`"\\'  # nvcc hands paths to a shell, inside double quotes


class KernelFile(str):
    """An implementation's name that stands for a file. The text is safe to share: it is never an absolute path."""

    path: Path
    whole: bool  # it runs the whole block, not single stages
    sha256: str
    version: str  # of the file and its headers, so that what is timed is what was verified


def is_path(name: object) -> bool:
    return isinstance(name, os.PathLike) or "/" in str(name) or str(name).lower().endswith(SUFFIXES)


def locate(key: str, name: str | os.PathLike[str]) -> KernelFile:
    """The file of `key=name`. Raises a ValueError that says what to type."""
    if isinstance(name, KernelFile):
        return name
    typed, whole = Path(os.path.expanduser(name)), key in ("impl", BLOCK)  # noqa: PTH111 (Path's can raise)
    starter = f"task=new stage={BLOCK if whole else key} lang=triton out=DIR writes one to start from."
    if typed.suffix not in SUFFIXES:
        raise ValueError(f"{key}={name} is not a .py or .cu file. {starter}")
    try:
        path = typed.resolve()
        contents, version = path.read_bytes(), version_of(path)
    except FileNotFoundError:
        raise ValueError(f"{key}={name} does not exist. A relative path starts from {Path.cwd()}. {starter}") from None
    except OSError as error:
        raise ValueError(f"{key}={name} cannot be read ({error.strerror}). Name a readable file.") from error
    if path.suffix == ".cu" and set(EXPANDED) & set(str(path)):
        raise ValueError(f"nvcc cannot compile {path}, since its path has one of {' '.join(EXPANDED)}. Rename it.")
    file = KernelFile(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.name)
    file.path, file.whole, file.version = path, whole, version
    file.sha256 = hashlib.sha256(contents).hexdigest()
    return file


def version_of(path: Path) -> str:
    return nvcc.digest(part.read_bytes() for part in (nvcc.dependencies(path) if path.suffix == ".cu" else [path]))


def imports_triton(source: bytes) -> bool:
    """Raises what `ast.parse` does."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(name.partition(".")[0] == "triton" for name in imported)


def shortened(text: str, files: Iterable[KernelFile]) -> str:
    """A tool's message, with paths as the files' names give them."""
    for file in files:
        text = text.replace(str(file.path), file)
        if file.path.parent.name:
            text = text.replace(f"{file.path.parent}/", file.removesuffix(file.path.name))
    return text
