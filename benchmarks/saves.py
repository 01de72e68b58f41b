"""Measures the seconds from a save to its result under watch=true, for an attention starter in each language.

    python benchmarks/saves.py [torch triton cuda] [key=value ...] > saves.csv

Each edit is followed by a save without a change, which finds its kernels in the compiler's cache. The difference
between the two is the compiler's own time.
"""

import csv
import json
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpt2block.user_kernels.starters import starter

RUN = Path(__file__).resolve().parents[1] / "run.py"
LANGUAGES = {"torch": "PyTorch", "triton": "Triton", "cuda": "CUDA"}
EDITS = 3
PAUSE = 0.5  # seconds between a result and the next save


def edited(language: str) -> str:
    """A version that no cache has seen. Triton's is keyed by the kernel's own lines."""
    text, mark = starter("attention", language), secrets.token_hex(8)
    if language == "triton":
        return re.sub(r"tl\.program_id.*", rf"\g<0>  # {mark}", text)
    return f"{text}{'//' if language == 'cuda' else '#'} {mark}\n"


def waits(language: str, overrides: list[str], folder: Path) -> Iterator[tuple[float, float]]:
    """For each edit, the seconds with the compiler and without it."""
    file = folder / f"attention.{'cu' if language == 'cuda' else 'py'}"
    file.write_text(starter("attention", language))
    command = [sys.executable, str(RUN), f"attention={file.name}", "model=random", "watch=true", "json=true"]
    with subprocess.Popen([*command, *overrides], cwd=folder, stdout=subprocess.PIPE, text=True) as watcher:

        def await_result() -> None:
            line = watcher.stdout.readline() if watcher.stdout else ""
            if not line or json.loads(line)["runs"][0]["verdict"] != "pass":
                sys.exit(f"The {LANGUAGES[language]} starter did not pass.")

        def save(text: str) -> float:
            time.sleep(PAUSE)
            start = time.monotonic()
            file.write_text(text)
            await_result()
            return time.monotonic() - start

        try:
            await_result()
            for _ in range(EDITS):
                text = edited(language)
                yield save(text), save(text)
        finally:
            watcher.kill()  # its workers end with it


def main(arguments: list[str]) -> None:
    overrides = [argument for argument in arguments if "=" in argument]
    languages = [argument for argument in arguments if "=" not in argument] or list(LANGUAGES)
    if unknown := set(languages) - set(LANGUAGES):
        sys.exit(f"{min(unknown)} is not a language. Name some of {', '.join(LANGUAGES)}.")
    write = csv.writer(sys.stdout).writerow
    write(("what", "time", "unit"))
    for language in languages:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            whole, rest = map(statistics.median, zip(*waits(language, overrides, Path(folder)), strict=True))
        write((f"From saving a {LANGUAGES[language]} file to its result", f"{whole:.1f}", "s"))
        if language != "torch":
            write((f"Of that, the {LANGUAGES[language]} compiler", f"{max(whole - rest, 0):.1f}", "s"))
        sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:])
