"""Times greedy generation on our blocks and with Hugging Face's `generate`, and judges what ours said."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2block.contract import torch_dtype
from gpt2block.job import Case, Contender, Model, Refusal
from gpt2block.result import Check
from gpt2block.whole.check import check_choices
from gpt2block.whole.decoder import Decoder
from gpt2block.whole.load import HFModel, load_model, load_vocabulary

log = logging.getLogger(__name__)

ROUNDS = {"cuda": 3, "cpu": 1}
WARM_UP = 2  # tokens: one from the prompt, and one from a step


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


class Lap:
    """One timed text. Hugging Face's `generate` takes it as a streamer."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._started = self._first = self._last = time.perf_counter()

    def add(self, tokens: list[int]) -> None:
        self._last = time.perf_counter()
        self._first = self._first if self.tokens else self._last
        self.tokens += tokens

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() == 1:  # the prompt comes first, as a batch
            self.add(tokens.tolist())

    def end(self) -> None:
        """`generate` calls it, and the last token has been timed already."""

    @property
    def speed(self) -> Speed:
        return Speed(len(self.tokens) / (self._last - self._started), 1e3 * (self._first - self._started))


class Race:
    """Loads the model and builds its kernels. The default `prompt` is `case.seq` tokens of the bundled text."""

    def __init__(
        self, model: Model, contender: Contender, case: Case, prompt: str | None, count: int, generator: torch.Generator
    ) -> None:
        log.info("Loading %s", model.name)
        self._whole = whole = load_model(model, generator).to(torch_dtype(case.dtype))
        self._vocabulary = vocabulary = load_vocabulary(model, whole.config.vocab_size)
        self._prompt = vocabulary.bundled_text()[: case.seq] if prompt is None else vocabulary.encode(prompt)
        self._count, self._matmul, known, positions = count, case.matmul, len(self._prompt), whole.config.n_positions
        if not known:
            raise Refusal("The prompt has no token that the model knows. Type another.")
        if known + count > positions:
            advice = f"Use tokens={positions - known} or fewer." if known < positions else "Shorten the prompt."
            raise Refusal(
                f"A prompt of {known} tokens and tokens={count} pass the model's {positions} positions. {advice}"
            )
        self.prompt = vocabulary.decode(self._prompt) if prompt is None else prompt
        log.info("Building %s", contender.name)
        self._decoder = Decoder(whole, known + count, **contender.options(case.matmul))
        self._ours(min(count, WARM_UP))

    def write(self, show: Callable[[str], None]) -> Lap:
        """Generates the text, and shows each piece as it comes."""
        shown = ""

        def show_news(tokens: list[int]) -> None:
            nonlocal shown
            text = self._vocabulary.decode(tokens)
            if len(tokens) < self._count:
                text = text.rstrip("\ufffd")  # a character can take several tokens
            show(text[len(shown) :])
            shown = text

        return self._ours(self._count, show_news)

    def finish(self, written: Lap) -> Generation:
        """Runs the other rounds, in which the two take turns."""
        log.info("Timing Hugging Face's generate")
        rounds = ROUNDS[self._whole.device.type]
        stock_lap(self._whole, self._prompt, min(self._count, WARM_UP))
        ours, stock = [written], [stock_lap(self._whole, self._prompt, self._count)]
        for _ in range(rounds - 1):
            ours.append(self._ours(self._count))
            stock.append(stock_lap(self._whole, self._prompt, self._count))
        log.info("Checking the tokens in float64")
        texts = dict.fromkeys(tuple(lap.tokens) for lap in ours)
        checks = [check_choices(self._whole, self._prompt, text, self._matmul) for text in texts]
        check, tokens = max(checks, key=lambda check: check.share), written.tokens
        agreed = next((i for i, (a, b) in enumerate(zip(tokens, stock[0].tokens, strict=True)) if a != b), len(tokens))
        return Generation(
            self._decoder.stages,
            len(self._prompt),
            tuple(tokens),
            self._vocabulary.decode(tokens),
            check,
            agreed,
            median_speed(ours) if check.share <= 1 else None,
            median_speed(stock),
            rounds,
        )

    def _ours(self, count: int, watch: Callable[[list[int]], None] | None = None) -> Lap:
        lap = new_lap(self._whole)
        for tokens in self._decoder.stream(self._prompt, count):
            lap.add(tokens)
            if watch:
                watch(lap.tokens)
        return lap


def stock_lap(whole: HFModel, prompt: Sequence[int], count: int) -> Lap:
    """The model has no end-of-text token set, so this too gives all `count` tokens."""
    lap, ids = new_lap(whole), torch.tensor([prompt], device=whole.device)
    whole.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=lap)
    return lap


def new_lap(whole: HFModel) -> Lap:
    if whole.device.type == "cuda":
        torch.cuda.synchronize()
    return Lap()


def median_speed(laps: Sequence[Lap]) -> Speed:
    speeds = [lap.speed for lap in laps]
    return Speed(statistics.median(s.tokens_per_s for s in speeds), statistics.median(s.first_token_ms for s in speeds))
