"""Lets a user's file import the modules beside it, and gives each version of the file its own copies of them."""

import importlib.util
import linecache
import sys
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gpt2block.user_kernels.sources import OURS, Sources

_first_seen: Sources = {}
_compiled: set[str] = set()  # the paths that `linecache` has been given
requested: set[str] = set()  # the packages that were first imported while a user's code ran


def compiled(path: Path, text: bytes) -> CodeType:
    """Never from bytecode, which misses an edit that keeps the file's size within one second.

    Triton reads a kernel's text through `linecache`, which keeps an entry without a time stamp as it is.
    """
    code = compile(text, path, "exec", dont_inherit=True)
    lines = [f"{line}\n" for line in importlib.util.decode_source(text).split("\n")]
    linecache.cache[str(path)] = len(text), None, lines, str(path)
    _compiled.add(str(path))
    return code


def compiled_texts() -> list[str]:
    return ["".join(linecache.getlines(path)) for path in _compiled]


def forget() -> None:
    """For a process that will not call any of the files again."""
    _first_seen.clear()
    _compiled.clear()
    requested.clear()
    linecache.clearcache()


class SourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, sources: Sources) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        return compiled(path, self._sources[path] if path in self._sources else path.read_bytes())


class Neighbours:
    """A reusable context manager. The modules of the file's folder are importable, and in `sys.modules`, only inside.

    They run as `sources` has them, so a late import gets the version that was hashed. Those that the program has
    imported itself stay shared with it, until one of the file's is edited.
    """

    def __init__(self, path: Path, sources: Sources) -> None:
        self._folder = path.parent
        self._sources = sources
        self._modules: dict[str, ModuleType] = {}
        self._names: set[str] = set()  # of the modules that are its own, loaded or not
        self._hidden: list[dict[str, ModuleType]] = []  # the program's, for each entry
        helpers = {helper: text for helper, text in sources.items() if helper != path}
        edited = [helper for helper, text in helpers.items() if _first_seen.setdefault(helper, text) != text]
        if edited:
            inside = (helper.relative_to(self._folder) for helper in helpers if helper.is_relative_to(self._folder))
            tops = {helper.parts[0].removesuffix(".py") for helper in inside}
            shared = {top for top in tops if self._lies_here(getattr(sys.modules.get(top), "__spec__", None))}
            self._names = {name for name in sys.modules if name.partition(".")[0] in shared}

    def __enter__(self) -> None:
        self._hidden.append(self._take_out())
        sys.modules.update(self._modules)
        sys.meta_path = [self, *sys.meta_path]  # a new list, since another thread may be going through the old one

    def __exit__(self, *exception: object) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._modules = self._take_out()
        sys.modules.update(self._hidden.pop())

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """The folder comes last, so that a file named triton.py can import Triton."""
        top = name.partition(".")[0]
        if path is None:
            requested.add(top)
        if top == OURS or (path is not None and top not in self._names) or BuiltinImporter.find_spec(name):
            return None
        spec = PathFinder.find_spec(name, [*sys.path, str(self._folder)] if path is None else path)
        if spec is None or (path is None and not self._lies_here(spec)):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = SourceLoader(name, str(Path(spec.loader.path).absolute()), self._sources)
        self._names.add(name)
        return spec

    def _lies_here(self, spec: ModuleSpec | None) -> bool:
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return any(place and Path(place).parent.resolve() == self._folder for place in places)

    def _take_out(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
