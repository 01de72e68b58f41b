"""Finds a user's kernel file and fixes its version. Runs none of its code, and does not import PyTorch."""

import ast
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpt2block.core import registry
from gpt2block.core.errors import UsageError
from gpt2block.core.family import BLOCK
from gpt2block.native import nvcc

SUFFIXES = (".py", ".cu")
EXPANDED = '$`"\\'  # nvcc hands paths to a shell, inside double quotes


@dataclass(frozen=True)
class KernelFile:
    name: str  # safe to share: never an absolute path
    path: Path
    whole_block: bool  # it runs the whole block, not single stages
    sha256: str
    version: str  # of the file and its headers, so that what is timed is what was verified

    def __str__(self) -> str:
        return self.name


Choice = str | KernelFile  # an implementation's name, or a user's file


def choose(key: str, value: Choice | os.PathLike[str]) -> Choice:
    """What the user's `key=value` stands for."""
    if isinstance(value, KernelFile):
        return value
    if is_path(value):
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
        contents, version = path.read_bytes(), version_of(path)
    except FileNotFoundError:
        raise UsageError(f"{key}={name} does not exist. A relative path starts from {Path.cwd()}. {starter}") from None
    except OSError as error:
        raise UsageError(f"{key}={name} cannot be read ({error.strerror}). Name a readable file.") from error
    if path.suffix == ".cu" and set(EXPANDED) & set(str(path)):
        raise UsageError(f"nvcc cannot compile {path}, since its path has one of {' '.join(EXPANDED)}. Rename it.")
    shown = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
    return KernelFile(shown, path, whole_block=whole, sha256=hashlib.sha256(contents).hexdigest(), version=version)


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
        text = text.replace(str(file.path), file.name)
        if file.path.parent.name:
            text = text.replace(f"{file.path.parent}/", file.name.removesuffix(file.path.name))
    return text
