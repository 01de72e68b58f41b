"""What a worker is asked, and what it tells its supervisor besides its findings, log records and `Machine`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpt2block.core.errors import UsageError
from gpt2block.results.job import Job

if TYPE_CHECKING:
    import torch

    from gpt2block.worker.kept import Kept


@dataclass(frozen=True)
class Progress:
    """Starts a step. If it names an owner, that variant has the job's timeout and takes the blame for a crash."""

    text: str
    owner: str | None = None
    case: Any = None  # what the owner is being tried on, for a request that blames less than a whole variant


@dataclass(frozen=True)
class Building:
    """nvcc has started, so the step may take longer."""

    text: str


@dataclass(frozen=True)
class Stopped:
    """A request's last message, or what stands for it if there was none. Without a reason, it has finished."""

    reason: str | None = None
    bad_input: bool = False
    uncapturable: bool = False


@dataclass(frozen=True)
class Idle:
    """A warm worker has cleared up after a request."""

    imported: tuple[Path, ...]  # users' modules that lie neither beside their files nor in the installation
    unfit: str | None  # why it should get no other request


@dataclass
class Request(ABC):
    """It is pickled to each worker with all that it has recorded, so a new one goes on where the last one crashed."""

    job: Job
    findings: list[Any] = field(default_factory=list, init=False)

    @abstractmethod
    def serve(self, session: "Session") -> None:
        """Runs in the worker, and imports what needs PyTorch itself."""

    def record(self, finding: Any) -> None:
        """Runs in both processes, for each `session.report`."""
        self.findings.append(finding)

    def record_crash(self, step: Progress, stopped: Stopped) -> bool:
        """Blames the crash on the step's owner, and tells whether work is left for a new worker."""
        raise UsageError(f"The run stopped at the step '{step.text}'. {stopped.reason}")


@dataclass
class Session:
    """What a request has at hand in the worker: the device, and the line to the supervisor."""

    request: Request
    send: Callable[[Any], None]
    device: "torch.device"
    read_clock: Callable[[], int | None]
    owner: str | None = None  # of the step that is under way
    kept: "Kept | None" = None  # by a warm worker, from its earlier requests

    def announce(self, text: str, owner: str | None = None, case: Any = None) -> None:
        self.owner = owner
        self.send(Progress(text, owner, case))

    def report(self, finding: Any) -> None:
        self.request.record(finding)
        self.send(finding)
