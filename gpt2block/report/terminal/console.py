"""The two streams of a command: results on standard output, and progress and errors on standard error."""

import contextlib
import json
import logging
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, cast

from rich.console import Console
from rich.text import Text

from gpt2block.report.terminal.streams import Stream
from gpt2block.results.result import Result

PIPED_WIDTH = 160  # a file or a pipe has no edge to wrap a table at
SILENCE = 10.0  # seconds after which a step is named again, where there is no spinner


class Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        errors = Stream(sys.stderr)
        self._results = Stream(sys.stdout, spare=errors)
        self.out = Console(file=cast(TextIO, self._results), width=None if self._results.isatty() else PIPED_WIDTH)
        self.err = Console(file=cast(TextIO, errors))
        self._prints_json = False
        self._spinner = self.err.status("", refresh_per_second=4)
        self._shown: set[str] = set()
        self._step = ""  # that is under way, where there is no spinner
        self._since = time.monotonic()

    @property
    def failure(self) -> OSError | None:
        """Why standard output could not be written. What was meant for it has then gone to standard error."""
        return self._results.failure

    def keep_output_for_json(self) -> None:
        """From now on, everything but `result` goes to standard error."""
        self._prints_json = True
        self.out = Console(file=self.err.file, width=None if self.err.is_terminal else PIPED_WIDTH)

    def result(self, result: Result) -> None:
        if self._prints_json:
            self._results.write(json.dumps(json.loads(result.to_json())) + "\n")

    def note(self, text: str) -> None:
        self.err.print(Text(text, "dim"), soft_wrap=True)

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
        self._step = ""
        self.out.out("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text), end="", highlight=False)

    @contextlib.contextmanager
    def progress(self) -> Iterator[None]:
        """Shows the package's log meanwhile: as a spinner on a terminal, and as one line a step elsewhere."""
        logger = logging.getLogger("gpt2block")
        level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        self._shown.clear()
        over = threading.Event()
        reminder = threading.Thread(target=self._remind, args=(over,), daemon=True)
        reminder.start()
        try:
            yield
        finally:
            over.set()
            reminder.join()
            self._step = ""
            self._spinner.stop()
            logger.removeHandler(self)
            logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        text, is_notice = record.getMessage(), record.levelno >= logging.WARNING
        if not self.err.is_terminal and not is_notice:
            self._step, self._since = text, time.monotonic()
        if self.err.is_terminal and not is_notice:
            self._spinner.update(Text(text))
            self._spinner.start()
        elif text not in self._shown:
            self._shown.add(text)
            self.err.print(Text(text, "yellow") if is_notice else Text(f"{text}..."), soft_wrap=True)

    def _remind(self, over: threading.Event) -> None:
        while not over.wait(SILENCE):
            if self._step and (seconds := time.monotonic() - self._since) >= SILENCE / 2:
                self.err.print(Text(f"{self._step} ({seconds:.0f} s so far)..."), soft_wrap=True)
