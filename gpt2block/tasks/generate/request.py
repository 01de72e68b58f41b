"""What task=generate asks of the worker, and what it gets back. Importing this does not import PyTorch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpt2block.core.errors import UsageError
from gpt2block.results.run import Check
from gpt2block.worker.messages import Progress, Request, Stopped

if TYPE_CHECKING:
    from gpt2block.worker.session import Session


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float  # from the call to the last token, so the prompt's time counts
    first_token_ms: float


@dataclass(frozen=True)
class Generation:
    stages: dict[str, str]
    prompt_tokens: int
    tokens: tuple[int, ...]
    text: str
    check: Check
    agreed: int  # how many of the first tokens are Hugging Face's too
    ours: Speed | None  # None if the check failed
    stock: Speed
    rounds: int


@dataclass
class GenerateRequest(Request):
    """Its findings are the pieces of the text as they come, and last a `Generation`."""

    prompt: str | None  # None for the case's `seq` tokens of the bundled text
    count: int

    def serve(self, session: "Session") -> None:
        from gpt2block.tasks.generate.measure import generate

        session.report(generate(self, session))

    def record_crash(self, step: Progress, stopped: Stopped) -> bool:
        raise UsageError(
            stopped.reason if stopped.bad_input else f"{self.job.variants[0].name} could not generate. {stopped.reason}"
        )
