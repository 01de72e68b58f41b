"""Shows the package's log while a run works: a spinner on a terminal, and one line per step elsewhere."""

import contextlib
import logging
from collections.abc import Iterator

from rich.console import Console
from rich.status import Status
from rich.text import Text


class Display(logging.Handler):
    def __init__(self, console: Console, status: Status | None) -> None:
        super().__init__()
        self._console, self._status = console, status
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text, is_notice = record.getMessage(), record.levelno >= logging.WARNING
        if self._status and not is_notice:
            self._status.update(Text(text))
        elif text not in self._shown:
            self._shown.add(text)
            self._console.print(Text(text, "yellow") if is_notice else Text(f"{text}..."), soft_wrap=True)


@contextlib.contextmanager
def progress(console: Console) -> Iterator[None]:
    logger = logging.getLogger("gpt2block")
    status = console.status("", refresh_per_second=4) if console.is_terminal else None
    display, level = Display(console, status), logger.level
    logger.addHandler(display)
    logger.setLevel(logging.INFO)
    try:
        with status or contextlib.nullcontext():
            yield
    finally:
        logger.removeHandler(display)
        logger.setLevel(level)
