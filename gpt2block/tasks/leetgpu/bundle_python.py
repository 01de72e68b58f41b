"""Makes one file of a Python function and everything in the project that it refers to, by following names.

Nothing is imported. Definitions keep their text and comments, and each comes after those that it uses.
"""

import ast
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
Import = tuple[str, str | None, str | None]  # a module, the name taken from it if any, and the name after `as`


class Module:
    """What each global name of one source file stands for."""

    def __init__(self, file: Path) -> None:
        self.file = file
        source = file.read_text(encoding="utf-8")
        self.lines = source.splitlines()
        self.definitions: dict[str, ast.stmt] = {}
        self.imports: dict[str, Import] = {}
        for statement in ast.parse(source).body:
            self.definitions |= dict.fromkeys(names_defined(statement), statement)
            for node in statement.body if isinstance(statement, ast.If) else [statement]:  # such as TYPE_CHECKING
                if isinstance(node, ast.Import):
                    self.imports |= {a.asname or a.name.split(".")[0]: (a.name, None, a.asname) for a in node.names}
                elif isinstance(node, ast.ImportFrom):
                    self.imports |= {a.asname or a.name: (node.module or "", a.name, a.asname) for a in node.names}


class Bundler:
    def __init__(self, substitutes: str) -> None:
        self._modules: dict[str, Module] = {}
        self._substitutes = self.module(substitutes)
        self._owners: dict[str, ast.stmt | Import] = {}
        self.imports: set[Import] = set()
        self.texts: list[str] = []

    def module(self, name: str) -> Module:
        if name not in self._modules:
            if not (file := file_of(name)):
                raise ValueError(f"{name} is not a module of the project, so it cannot be exported.")
            self._modules[name] = Module(file)
        return self._modules[name]

    def take(self, module: Module, name: str) -> None:
        """Makes `name` mean in the bundle what it means in `module`. Any that it does not know is a builtin."""
        if name in module.definitions:
            module = self._substitutes if name in self._substitutes.definitions else module
            definition = module.definitions[name]
            if all([self._claim(bound, definition) for bound in names_defined(definition)]):  # noqa: C419
                self.texts.append(self._text(module, definition))
        elif found := module.imports.get(name):
            source, original, _ = found
            if source.partition(".")[0] != ROOT.name:
                self._claim(name, found)
                self.imports.add(found)
            elif original != name or file_of(f"{source}.{original}"):
                raise ValueError(f"{module.file.name} uses {name} in a way that cannot be exported. Import it by name.")
            else:
                self.take(self.module(source), original)

    def _claim(self, name: str, owner: ast.stmt | Import) -> bool:
        """Whether the name is new."""
        is_new = name not in self._owners
        if self._owners.setdefault(name, owner) != owner:
            raise ValueError(f"Two things that the export needs are both called {name}. Rename one.")
        return is_new

    def _text(self, module: Module, node: ast.stmt) -> str:
        """Takes what the definition uses, and gives its source with the comment above it."""
        scopes = scopes_in(symtable.symtable(ast.unparse(node), "", "exec"))
        used = {s.get_name() for scope in scopes for s in scope.get_symbols() if s.is_referenced() and s.is_global()}
        for name in sorted(used):
            self.take(module, name)
        lines = module.lines
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        while first and lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(lines[first : node.end_lineno])


def bundle(module: str, function: str, substitutes: str) -> str:
    """A definition in the module `substitutes` stands in for every other of the same name."""
    bundler = Bundler(substitutes)
    bundler.take(bundler.module(module), function)
    docstring = ast.get_docstring(ast.parse("\n".join(bundler.module(module).lines)))
    ordered = sorted(bundler.imports, key=lambda i: (i[0].split(".")[0] not in sys.stdlib_module_names, spelled(i)))
    heading = [spelled(found) for found in ordered]
    if docstring:
        heading.insert(0, f'"""{docstring}\n"""\n')
    return "\n\n\n".join(["\n".join(heading), *bundler.texts]) + "\n"


def spelled(found: Import) -> str:
    source, name, alias = found
    return (f"from {source} import {name}" if name else f"import {source}") + (f" as {alias}" if alias else "")


def file_of(module: str) -> Path | None:
    package, *parts = module.split(".")
    places = (ROOT.joinpath(*parts, "__init__.py"), ROOT.joinpath(*parts).with_suffix(".py"))
    return next((place for place in places if package == ROOT.name and place.is_file()), None)


def names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []


def scopes_in(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from scopes_in(child)
