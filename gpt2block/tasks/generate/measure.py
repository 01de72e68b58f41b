"""In the worker: times greedy `generate` of a patched model and of the stock one, and verifies the former."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpt2block.core.errors import Unsupported, UsageError
from gpt2block.core.family import STEPS
from gpt2block.core.precision import torch_dtype
from gpt2block.models.blocks import Vocabulary
from gpt2block.models.from_hf import arguments_of
from gpt2block.models.patching import patch
from gpt2block.models.patching.generate import SLOW_LOOP
from gpt2block.models.patching.kernels import FALLING_BACK
from gpt2block.models.whole_model import HFModel, blocks_of, load_model, load_vocabulary
from gpt2block.results import roofline
from gpt2block.results.job import Job
from gpt2block.tasks.generate import GenerateRequest, Generation, Speed
from gpt2block.timing.timers import HostTimer, Schedule, interleave
from gpt2block.verify.model import check_choices
from gpt2block.worker.messages import Session

ROUNDS = {"cuda": 3, "cpu": 1}
WARM_UP = 2  # tokens of the stock model: one from the prompt, and one from a step


class Streamer:
    """Collects one text."""

    def __init__(self, watch: Callable[[list[int]], None] | None = None) -> None:
        self.tokens: list[int] = []
        self.first_token_ms = 0.0
        self._watch = watch
        self._started = time.perf_counter()

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() > 1:  # the prompt comes first, as a batch
            return
        if not self.tokens:
            self.first_token_ms = 1e3 * (time.perf_counter() - self._started)
        self.tokens += tokens.tolist()
        if self._watch:
            self._watch(self.tokens)

    def end(self) -> None:
        """`generate` calls it."""


def generate(request: GenerateRequest, session: Session) -> Generation:
    job, count = request.job, request.count
    (variant,) = job.variants
    owner = variant.name if job.device else None  # Triton's interpreter can outlast any timeout
    session.announce(f"Loading {job.model.name}")
    generator = torch.Generator(session.device).manual_seed(job.seed)
    model = load_model(job.model, generator, torch_dtype(job.case.dtype))
    vocabulary = load_vocabulary(job.model, model.config.vocab_size)
    prompt = vocabulary.bundled_text()[: job.case.seq] if request.prompt is None else vocabulary.encode(request.prompt)
    require_positions(len(prompt), count, model.config.max_position_embeddings)

    # Each round and the warm-up have a prompt of their own, so that no kernel can answer from memory.
    rounds = ROUNDS[session.device.type]
    *prompts, warm_up = ([(token + shift) % model.config.vocab_size for token in prompt] for shift in range(rounds + 1))

    session.announce(f"Building {variant.name}", owner)
    patched = patch(copy.deepcopy(model), **arguments_of(variant, job.case))
    warm(patched, warm_up, count if job.device else min(count, WARM_UP))  # the graphs depend on the text's length
    session.announce("Generating")
    continued(model, warm_up, min(count, WARM_UP), Streamer())

    session.report(vocabulary.decode(prompt) if request.prompt is None else request.prompt)
    show = text_reporter(vocabulary, count, session.report)
    ours: list[Streamer] = []
    stock: list[Streamer] = []

    def our_round() -> None:
        ours.append(continued(patched, prompts[len(ours)], count, Streamer(None if ours else show)))

    def stock_round() -> None:
        stock.append(continued(model, prompts[len(stock)], count, Streamer()))

    def on_turn(name: str | None) -> None:
        session.announce("Timing against Hugging Face's generate" if ours else "Generating", name)

    our_timer, stock_timer = (HostTimer(run, count, session.device) for run in (our_round, stock_round))
    interleave([(owner, our_timer), (None, stock_timer)], Schedule(rounds), on_turn)

    session.announce("Checking the tokens in float64")
    checks = (
        check_choices(model, ids, text.tokens, job.case.precision) for ids, text in zip(prompts, ours, strict=True)
    )
    check = max(checks, key=lambda check: check.share)
    if check.share <= 1:
        require_possible(our_timer.median_us / len(blocks_of(model)), job)
    tokens = ours[0].tokens
    return Generation(
        stages=blocks_of(patched)[0]._kernels.current().stages,
        prompt_tokens=len(prompt),
        tokens=tuple(tokens),
        text=vocabulary.decode(tokens),
        check=check,
        agreed=next((i for i, (a, b) in enumerate(zip(tokens, stock[0].tokens, strict=True)) if a != b), count),
        ours=speed(our_timer, ours) if check.share <= 1 else None,
        stock=speed(stock_timer, stock),
        rounds=len(ours),
    )


def continued(model: HFModel, prompt: list[int], count: int, streamer: Streamer) -> Streamer:
    """The model has no end-of-text token set, so it gives all `count` tokens."""
    ids = torch.tensor([prompt], device=model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=streamer)
    return streamer


def warm(patched: HFModel, prompt: list[int], count: int) -> None:
    """Refuses kernels that Hugging Face's code would stand in for."""
    with warnings.catch_warnings():
        for fallback in (FALLING_BACK, SLOW_LOOP):
            warnings.filterwarnings("error", fallback)
        try:
            continued(patched, prompt, count, Streamer())
        except UserWarning as warning:
            raise Unsupported(str(warning).removeprefix(FALLING_BACK).removeprefix(SLOW_LOOP)) from None


def require_positions(length: int, count: int, positions: int) -> None:
    if not length:
        raise UsageError("The prompt has no token that the model knows. Type another.")
    if length + count > positions:
        excess = f"A prompt of {length} tokens and tokens={count} pass the model's {positions} positions."
        advice = f"Use tokens={positions - length} or fewer." if length < positions else "Shorten the prompt."
        raise UsageError(f"{excess} {advice}")


def require_possible(block_us: float, job: Job) -> None:
    """Each new token takes every block's weights once, at least."""
    work = roofline.work(STEPS, replace(job.case, seq=1, context=0), job.model)
    if impossible := work.too_fast(block_us, roofline.ceiling(job)):
        raise UsageError(f"For one token, a block of {job.variants[0].name} {impossible}")


def text_reporter(vocabulary: Vocabulary, count: int, report: Callable[[str], None]) -> Callable[[list[int]], None]:
    """Takes all the tokens so far, and reports the text that is new."""
    shown = ""

    def show(tokens: list[int]) -> None:
        nonlocal shown
        text = vocabulary.decode(tokens)
        text = text.rstrip("\ufffd") if len(tokens) < count else f"{text}\n\n"  # a character can take several tokens
        report(text[len(shown) :])
        shown = text

    return show


def speed(timer: HostTimer, texts: list[Streamer]) -> Speed:
    return Speed(1e6 / timer.time.median_us, statistics.median(text.first_token_ms for text in texts))
