"""A tuning's progress: a bar on a terminal, and a line for each combination elsewhere."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from gpt2block.report.terminal.console import Terminal

log = logging.getLogger(__name__)

BAR_WIDTH = 24


@contextlib.contextmanager
def shown(terminal: Terminal, total: int, tried: Callable[[], int]) -> Iterator[None]:
    """The bar takes the spinner's place, and shows the worker's step beside it."""
    step = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = BarColumn(BAR_WIDTH), MofNCompleteColumn(), TimeElapsedColumn(), step
    is_terminal = terminal.err.is_terminal
    bar = Progress(*columns, console=terminal.err, transient=True, expand=True, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def to_bar(record: logging.LogRecord) -> bool:
        """Whether the terminal is to print the record too."""
        if record.levelno >= logging.WARNING:
            return True
        before, now = bar.tasks[0].completed, tried()
        bar.update(task, completed=now, description=record.getMessage())
        if now > before and not is_terminal:
            log.info("Tried %d of %d combinations", now, total)
        return not is_terminal

    terminal.addFilter(to_bar)
    try:
        with terminal.progress(), bar if is_terminal else contextlib.nullcontext():
            yield
    finally:
        terminal.removeFilter(to_bar)
