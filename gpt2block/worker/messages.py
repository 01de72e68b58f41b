"""What a worker tells its supervisor. `Finished`, `Refused`, `Crashed` and `Uncapturable` are its last words."""

from dataclasses import dataclass

from gpt2block.result import Input, Machine, Run


@dataclass(frozen=True)
class Doing:
    """Starts a step. If a contender is named, it has the job's timeout and takes the blame for a crash."""

    text: str
    contender: str | None = None


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Started:
    machine: Machine
    input: Input | None = None


@dataclass(frozen=True)
class Settled:
    """A contender's final outcome. A restarted worker leaves that contender out."""

    run: Run


@dataclass(frozen=True)
class Finished:
    pass


@dataclass(frozen=True)
class Refused:
    """The job cannot run, whoever takes part."""

    reason: str


@dataclass(frozen=True)
class Crashed:
    reason: str


@dataclass(frozen=True)
class Uncapturable:
    reason: str


Ending = Finished | Refused | Crashed | Uncapturable
Message = Doing | Logged | Started | Settled | Ending
