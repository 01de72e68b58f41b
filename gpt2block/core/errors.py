"""The errors that are the user's to mend. Any other exception is a fault in a kernel, a library or this project."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message says what was found, what was expected and what to type."""


class Unsupported(UsageError):
    """A valid case that an implementation does not cover. The message names both, and what to use instead."""


def require_choice(key: str, value: object, choices: Iterable[str], *others: str) -> None:
    choices = list(choices)
    if value not in choices:
        close = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {key}={close[0]}?" if close else ""
        raise UsageError(f"{key}={value} is not known.{hint} Choose from {', '.join([*choices, *others])}.")
