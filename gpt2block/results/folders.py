"""Gives each job a folder of its own, and writes its result there whole or not at all."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from gpt2block.core.errors import UsageError

RUNS = Path("profiles/runs")
RESULT = "result.json"
DRAFT = "result.json.part"  # creating it claims the folder, and renaming it publishes the result


@contextlib.contextmanager
def claimed(out: str | None, jobs: int, sweep: bool) -> Iterator[list[Path]]:
    """A folder for each job. Those that it made and that get no result are removed again."""
    with contextlib.ExitStack() as cleanup:
        try:
            root = root_of(out, cleanup)
            if any(root.glob(f"{RESULT}*")) or any(root.glob(f"0/{RESULT}*")):
                raise FileExistsError
            folders = [root / str(number) for number in range(jobs)] if sweep else [root]
            for folder in folders:
                if not folder.exists():
                    cleanup.callback(remove_if_empty, folder)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / DRAFT).touch(exist_ok=False)
                cleanup.callback((folder / DRAFT).unlink, missing_ok=True)
        except FileExistsError as error:
            advice = "Name a new folder, or remove that one."
            raise UsageError(f"out={out} is a file or holds another run. {advice}") from error
        except OSError as error:
            raise unwritable(out or RUNS, error) from error
        yield folders


@contextlib.contextmanager
def reusable(out: str | None, jobs: int, sweep: bool) -> Iterator[list[Path]]:
    """For a task that writes no result, and so may write where a run lies."""
    with contextlib.ExitStack() as cleanup:
        try:
            yield [root_of(out, cleanup)]
        except OSError as error:
            raise unwritable(out or RUNS, error) from error


def root_of(out: str | None, cleanup: contextlib.ExitStack) -> Path:
    """`out`, or a new folder under `RUNS`. What is made on the way to it and stays empty is removed again."""
    root = Path(out).expanduser() if out else RUNS
    for folder in (*reversed(root.parents), root):
        if not folder.exists():
            cleanup.callback(remove_if_empty, folder)
    if not out:
        root = new_folder()
        cleanup.callback(remove_if_empty, root)
    return root


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def unwritable(place: Path | str, error: OSError) -> UsageError:
    return UsageError(f"{place} cannot be written ({error.strerror}). Name another folder in out=.")


def new_folder() -> Path:
    RUNS.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = RUNS / (stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def publish(folder: Path, text: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)  # a launched job can outlive the command that claimed its folder
    (folder / DRAFT).write_text(text, encoding="utf-8")
    return (folder / DRAFT).replace(folder / RESULT)
