"""The two streams of a command: results on standard output, and progress and errors on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

PIPED_WIDTH = 160  # a file or a pipe has no edge to wrap a table at


class Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.out = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH)
        self.err = Console(stderr=True)
        self._spinner = self.err.status("", refresh_per_second=4)
        self._shown: set[str] = set()

    def line(self, text: str) -> None:
        self.out.print(Text(text), soft_wrap=True)

    def wrote(self, *files: Path) -> None:
        for file in files:
            self.line(f"Wrote {file}")

    def error(self, *messages: object) -> None:
        for message in messages:
            self.err.print(Text.assemble(("error: ", "bold red"), str(message)), soft_wrap=True)

    def stream(self, text: str) -> None:
        """A piece of a model's text, which can hold escape sequences. The spinner waits for the next step."""
        self._spinner.stop()
        self.out.out("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text), end="", highlight=False)

    @contextlib.contextmanager
    def progress(self) -> Iterator[None]:
        """Shows the package's log meanwhile: as a spinner on a terminal, and as one line a step elsewhere."""
        logger = logging.getLogger("gpt2block")
        level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        self._shown.clear()
        try:
            yield
        finally:
            self._spinner.stop()
            logger.removeHandler(self)
            logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        text, is_notice = record.getMessage(), record.levelno >= logging.WARNING
        if self.err.is_terminal and not is_notice:
            self._spinner.update(Text(text))
            self._spinner.start()
        elif text not in self._shown:
            self._shown.add(text)
            self.err.print(Text(text, "yellow") if is_notice else Text(f"{text}..."), soft_wrap=True)
