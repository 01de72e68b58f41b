"""task=generate: streams a greedy text from the whole model, then shows its speed beside Hugging Face's."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rich.console import Group
from rich.text import Text

from gpt2block.core.errors import UsageError
from gpt2block.report.format import figure
from gpt2block.report.terminal.console import Terminal
from gpt2block.report.terminal.table import error_cell, grid_of, legend_of
from gpt2block.results.job import Job
from gpt2block.results.result import CORRECT, FORMAT, WRONG
from gpt2block.results.run import Check
from gpt2block.tasks.common.jobs import case_of, choose_device, model_of, warn_of_interpreter
from gpt2block.tasks.common.task import Config, Outcome, Task, key
from gpt2block.tasks.common.variants import variants_of
from gpt2block.worker import devices, memory
from gpt2block.worker.messages import Progress, Request, Session, Stopped
from gpt2block.worker.supervisor import Supervisor

FILE = "generation.json"
PROMPT_TOKENS = 32  # of the bundled text, where there is no prompt
TOKENS_ON_GPU, TOKENS_ON_CPU = 256, 32


@dataclass
class GenerateConfig(Config):
    prompt: str | None = key(None, "the text to continue; default: seq tokens of a bundled one", "text")
    tokens: int | None = key(None, "how many to add", least=1)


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

    def serve(self, session: Session) -> None:
        from gpt2block.tasks.generate.measure import generate

        session.report(generate(self, session))

    def record_crash(self, step: Progress, stopped: Stopped) -> bool:
        name = self.job.variants[0].name
        raise UsageError(stopped.reason if stopped.bad_input else f"{name} could not generate. {stopped.reason}")


def prepare(config: GenerateConfig) -> GenerateRequest:
    if config.prompt is not None and config.seq is not None:
        raise UsageError("seq= takes a prompt of that length from the bundled text, and prompt= is one. Leave one out.")
    if any("\ud800" <= character <= "\udfff" for character in config.prompt or ""):
        raise UsageError("prompt= holds bytes that are not UTF-8. Type it as text.")
    device = choose_device(config.gpu)
    job = Job(
        variants=variants_of(config, device),
        case=replace(case_of(config, on_gpu=device is not None), batch=1, seq=config.seq or PROMPT_TOKENS, causal=True),
        model=model_of(config, whole=True),
        device=device,
        seed=config.seed,
        timeout=config.timeout,
    )
    memory.require_room_for_model(job.model, job.case, device)
    if not device:
        warn_of_interpreter(job.variants)
    return GenerateRequest(job, config.prompt, config.tokens or (TOKENS_ON_GPU if device else TOKENS_ON_CPU))


def run(request: GenerateRequest, folder: Path, terminal: Terminal) -> Outcome:
    job = request.job
    if (file := folder / FILE).exists():
        raise UsageError(f"out={folder} holds another run. Name a new folder, or remove that one.")
    with terminal.progress(), devices.holding(job.device):
        Supervisor(request, lambda finding: terminal.stream(finding) if isinstance(finding, str) else None).run()
    generation: Generation = request.findings[-1]
    name = job.variants[0].name
    device = job.device.name if job.device else "CPU"
    precision = job.case.precision
    terminal.out.print(
        render(generation, name, f"{job.model.name} in {precision} on the {device}", precision.is_quantised)
    )
    setting = {"format": FORMAT, "name": name, "model": job.model.name, "device": device, "seed": job.seed}
    setting |= {"dtype": job.case.dtype, "matmul": job.case.matmul, "prompt": request.prompt}
    file.write_text(json.dumps(setting | asdict(generation)), encoding="utf-8")
    return Outcome(CORRECT if generation.ours else WRONG, written=(file,))


def render(result: Generation, name: str, setting: str, quantised: bool) -> Group:
    ours, stock = result.ours, result.stock
    grid = grid_of(("", "verdict", "error", "tokens/s", "first token ms", "speed-up"), left=("", "verdict"))
    speeds = (figure(ours.tokens_per_s), figure(ours.first_token_ms)) if ours else ()
    grid.add_row(Text(name), Text("pass", "green") if ours else Text("fail", "red"), error_cell(result.check), *speeds)
    gain = f"{ours.tokens_per_s / stock.tokens_per_s:.2f}×" if ours else ""
    grid.add_row("stock generate", "", "", figure(stock.tokens_per_s), figure(stock.first_token_ms), gain)
    rounds = f"the median of {result.rounds} prompts of this length" if result.rounds > 1 else "one run"
    legend = {
        "stages": ", ".join(f"{stage}={impl}" for stage, impl in result.stages.items()),
        "error": "rounding units by which the worst token's logit is below the best one in float64 / allowed",
        "tokens/s": f"wall time, the prompt's included: {rounds} after a warm-up",
    }
    if not ours:
        closing = Text(f"{name}: fail. It chose an unlikely {result.check.where}. Try task=verify.", "red")
    elif result.agreed < len(result.tokens):
        cause = "Its weights are not quantised" if quantised else "Rounding then decided a near tie"
        closing = Text(f"The first {result.agreed} tokens are Hugging Face's. {cause}.")
    else:
        closing = Text("Every token is Hugging Face's.")
    heading = Text(f"{setting}: {len(result.tokens)} tokens after a prompt of {result.prompt_tokens}", "bold")
    return Group(heading, grid, *legend_of(legend), closing)


TASK = Task(
    summary="continue a text with the whole model, against Hugging Face's generate",
    takes=("weights",),
    config=GenerateConfig,
    prepare=prepare,
    run=run,
    refuses=("batch", "causal", "layer", "vs"),
    implied=("batch=1", "causal=true"),
    because="runs one text through every block, against hf's generate",
)
