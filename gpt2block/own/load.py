"""Loads each version of a user's file once."""

from types import ModuleType

from gpt2block.own import cuda, python
from gpt2block.own.files import KernelFile, version_of

_loaded: dict[tuple[object, ...], ModuleType] = {}


def implementation(file: KernelFile) -> ModuleType:
    """Has the hooks of `contract.py`. None of them comes from the file, whose other names mean nothing here."""
    key = (str(file), file.path, file.version, file.whole)
    if key not in _loaded:
        if not file.path.is_file() or version_of(file.path) != file.version:
            raise ValueError(f"{file} was changed after this run had started. Run it again.")
        module = ModuleType(file)
        vars(module).update((cuda if file.path.suffix == ".cu" else python).hooks(file))
        _loaded[key] = module
    return _loaded[key]
