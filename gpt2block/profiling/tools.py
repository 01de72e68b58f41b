"""Finds NVIDIA's profilers, and runs a command with its output kept."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2block.job import Refusal
from gpt2block.profiling.script import ProfileError

ROOTS = (Path("/usr/local/cuda"), Path("/opt/nvidia"), Path("/usr/local"), Path("/usr/lib"))
PRODUCTS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute"}
COMPUTE = ("nsight-compute*", "nsight-compute/*", "NVIDIA-Nsight-Compute*")
BUNDLED_NSYS = "host/target-linux-*/nsys"
PLACES = {
    "nsys": (
        *(f"{folder}bin/nsys" for folder in ("", "nsight-systems*/", "nsight-systems*/*/")),
        BUNDLED_NSYS,
        *(f"{folder}/{BUNDLED_NSYS}" for folder in COMPUTE),
    ),
    "ncu": ("bin/ncu", *(f"{folder}/ncu" for folder in COMPUTE)),
}
PROGRESS = re.compile(r"\[[= ]*\d+%[= ]*\]|^==PROF==")
LINES_SHOWN = 8
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str

    @property
    def remarks(self) -> str:
        """What a command that claims success had to say. A failure is reported in its own right."""
        return "" if self.status else str(self)

    def __str__(self) -> str:
        ending = f"exit status {self.status}" if self.status >= 0 else f"signal {-self.status}"
        lines = [line.strip() for line in self.output.splitlines() if line.strip() and not PROGRESS.search(line)]
        return "\n  ".join([f"It ended with {ending}.{' Its last words:' * bool(lines)}", *lines[-LINES_SHOWN:]])


def find(tool: str) -> Path:
    """The one on PATH, else the newest in the first usual place that has any."""
    for candidate in candidates(tool):
        if candidate.is_file() and os.access(candidate, os.X_OK):
            return candidate
    raise Refusal(
        f"profile={tool} needs {PRODUCTS[tool]}, and there is no {tool} on PATH, in CUDA_HOME or under /opt/nvidia. "
        "Install it and put it on PATH, or use profile=torch."
    )


def candidates(tool: str) -> Iterator[Path]:
    if found := shutil.which(tool):
        yield Path(found)
    roots = [Path(home)] if (home := os.environ.get("CUDA_HOME")) else []
    if ncu := shutil.which("ncu"):
        roots += Path(ncu).resolve().parents[:2]
    for place in PLACES[tool]:
        for root in (*roots, *ROOTS):
            yield from sorted(root.glob(place), reverse=True)


def literal(path: Path) -> str:
    """Both tools expand macros such as %p in the name of their report."""
    return str(path.absolute()).replace("%", "%%")


def execute(command: Sequence[str | Path], limit: float, environment: Mapping[str, str] | None = None) -> Outcome:
    """Output goes to a file, since a daemon that a profiler leaves behind would hold a pipe open."""
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise ProfileError(f"{command[0]} could not be started ({error.strerror}). Install it again.") from error
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired as error:
            raise ProfileError(
                f"{Path(command[0]).name} gave no answer in {limit:g} s. If it is just slow, raise timeout=."
            ) from error
        finally:
            stop(process)
        output.seek(0)
        return Outcome(process.returncode, output.read().decode(errors="replace"))


def stop(process: subprocess.Popen[bytes]) -> None:
    """Asks first, so that a profiler can end the process that it launched."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, request)
                process.wait(GRACE_SECONDS)
