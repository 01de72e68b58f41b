"""Builds dataclasses from parsed JSON, and says where a value is not what its annotation asks for."""

import functools
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

WORDS = {str: "text", int: "a whole number", float: "a finite number", bool: "true or false"}

hints_of = functools.cache(get_type_hints)


def typed(kind: Any, value: Any, where: str) -> Any:
    """Unknown keys are ignored. A key that is absent or null takes its field's default, if there is one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        inner = next(argument for argument in arguments if argument is not NoneType)
        return None if value is None else typed(inner, value, where)
    if origin is Literal:
        require(value in arguments, value, where, f"one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        require(isinstance(value, list), value, where, "a list")
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        require(len(value) == len(kinds), value, where, f"a list of {len(kinds)}")
        return tuple(typed(kinds[index], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is Mapping:
        require(isinstance(value, dict), value, where, "an object")
        return {key: typed(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return instance(kind, value, where)
    fits = type(value) in (int, float) and abs(value) <= sys.float_info.max if kind is float else type(value) is kind
    require(fits, value, where, WORDS[kind])
    return value


def instance(kind: Any, value: Any, where: str) -> Any:
    require(isinstance(value, dict), value, where, "an object")
    given = {
        field.name: typed(hints_of(kind)[field.name], value.get(field.name), f"{where}.{field.name}")
        for field in fields(kind)
        if value.get(field.name) is not None or (field.default is MISSING and field.default_factory is MISSING)
    }
    return kind(**given)


def require(holds: bool, value: Any, where: str, expected: str) -> None:
    if not holds:
        found = "missing" if value is None else reprlib.repr(value)
        raise ValueError(f"{where} is {found}, and should be {expected}")
