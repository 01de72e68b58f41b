"""task=generate: streams a greedy text from the whole model, then shows its speed beside Hugging Face's."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.text import Text

from gpt2block import lock, memory
from gpt2block.cli import folders, hardware, interpreted
from gpt2block.cli.contenders import subject_of
from gpt2block.cli.progress import progress
from gpt2block.cli.resolve import case_of, model_of
from gpt2block.cli.schema import Config
from gpt2block.cli.table import error_cell, figure, grid_of, legend_of
from gpt2block.contract import default_impl
from gpt2block.job import Card, Case, Contender, Model, Refusal

if TYPE_CHECKING:
    from gpt2block.whole.race import Generation

FILE = "generation.json"
PROMPT_TOKENS = 32  # of the bundled text, where there is no prompt
TOKENS_ON_GPU, TOKENS_ON_CPU = 256, 32
CORRECT, WRONG = 0, 1


def run(config: Config, program: str, out: Console, err: Console) -> int:
    check_keys(config)
    with progress(err):
        card = hardware.choose_card(config.gpu, program)
        subject = subject_of(config, default_impl(card.arch if card else None))
        case = replace(case_of(config, on_gpu=card is not None), batch=1, seq=config.seq or PROMPT_TOKENS, causal=True)
        model = model_of(config, needs_weights=True)
        memory.require_room_for_whole(model, case.dtype, card)
        if not card:
            interpreted.warn_of([subject])
    with folders.claimed(config.out, 1, sweep=False) as (folder,):
        if (folder / FILE).exists():
            raise Refusal(f"out={config.out} holds another run. Name a new folder, or remove that one.")
        try:
            result = generate(config, model, subject, case, card, out, err)
        except ValueError:
            raise
        except Exception as error:  # from nvcc, the capture or a user's kernel; uncaught, it would exit as WRONG
            raise Refusal(f"{subject.name} could not generate. {type(error).__name__}: {error}") from error
        device = card.name if card else "CPU"
        out.print(render(result, subject, f"{model.name} in {case.dtype} on the {device}"))
        setting = {"name": subject.name, "model": model.name, "device": device, "seed": config.seed}
        record = {"format": 1, **setting, "dtype": case.dtype, "matmul": case.matmul, "prompt": config.prompt}
        (folder / FILE).write_text(json.dumps(record | asdict(result)), encoding="utf-8")
        out.print(Text(f"Wrote {folder / FILE}"), soft_wrap=True)
    return CORRECT if result.ours else WRONG


def check_keys(config: Config) -> None:
    if config.tokens is not None and config.tokens < 1:
        raise Refusal(f"tokens={config.tokens} is out of range. Give a whole number from 1 up.")
    if config.prompt is not None and config.seq is not None:
        raise Refusal("seq= takes a prompt of that length from the bundled text, and prompt= is one. Leave one out.")
    if any("\ud800" <= character <= "\udfff" for character in config.prompt or ""):
        raise Refusal("prompt= holds bytes that are not UTF-8. Type it as text.")
    unused = {
        "batch": config.batch not in (None, 1),
        "causal": config.causal is False,
        "layer": config.layer is not None,
        "vs": config.vs is not None,
    }
    for key, is_set in unused.items():
        if is_set:
            raise Refusal(f"task=generate runs one text through every block, against hf's generate. Leave {key}= out.")


def generate(
    config: Config, model: Model, subject: Contender, case: Case, card: Card | None, out: Console, err: Console
) -> Generation:
    count = config.tokens or (TOKENS_ON_GPU if card else TOKENS_ON_CPU)

    def show(text: str) -> None:
        safe = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)  # a model can write escapes
        out.out(safe, end="", highlight=False)

    with contextlib.ExitStack() as held:
        with progress(err):
            if card:
                held.enter_context(lock.exclusive(card.uuid, card.name))
                os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # which the card's ordinal counts in
            import torch

            from gpt2block.whole.race import Race

            if card:
                if not torch.cuda.is_available():
                    raise Refusal(f"This PyTorch cannot use the {card.name}. Install a CUDA build, or use gpu=cpu.")
                torch.cuda.set_device(card.ordinal)
            generator = torch.Generator(f"cuda:{card.ordinal}" if card else "cpu").manual_seed(config.seed)
            race = Race(model, subject, case, config.prompt, count, generator)
        show(race.prompt)
        written = race.write(show)
        show("\n\n")
        with progress(err):
            return race.finish(written)


def render(result: Generation, subject: Contender, setting: str) -> Group:
    count, ours, stock = len(result.tokens), result.ours, result.stock
    grid = grid_of(("", "verdict", "error", "tokens/s", "first token ms", "speed-up"), left=("", "verdict"))
    speeds = (figure(ours.tokens_per_s), figure(ours.first_token_ms)) if ours else ()
    grid.add_row(
        Text(subject.name), Text("pass", "green") if ours else Text("fail", "red"), error_cell(result.check), *speeds
    )
    gain = f"{ours.tokens_per_s / stock.tokens_per_s:.2f}×" if ours else ""
    grid.add_row("stock generate", "", "", figure(stock.tokens_per_s), figure(stock.first_token_ms), gain)
    rounds = f"the median of {result.rounds} runs" if result.rounds > 1 else "one run"
    legend = {
        "stages": ", ".join(f"{stage}={name}" for stage, name in result.stages.items()),
        "error": "rounding units by which the worst token's logit is below the best one in float64 / allowed",
        "tokens/s": f"wall time, the prompt's included: {rounds} after a warm-up",
    }
    if not ours:
        closing = Text(f"{subject.name}: fail. It chose an unlikely {result.check.where}. Try task=verify.", "red")
    elif result.agreed < count:
        closing = Text(f"The first {result.agreed} tokens are Hugging Face's. Rounding then decided a near tie.")
    else:
        closing = Text("Every token is Hugging Face's.")
    heading = Text(f"{setting}: {count} tokens after a prompt of {result.prompt_tokens}", "bold")
    return Group(heading, grid, *legend_of(legend), closing)
