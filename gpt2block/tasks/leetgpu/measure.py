"""In the worker: checks each entry against Hugging Face in float64, and then times those that passed."""

import contextlib
import ctypes
import functools
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from gpt2block.core.errors import UsageError
from gpt2block.models.blocks import attention_mask, new_block
from gpt2block.native.triton_launch import redirected
from gpt2block.profiling.capture import Capture
from gpt2block.profiling.target import BATCHES, Target
from gpt2block.results.run import Margin
from gpt2block.results.stats import estimate
from gpt2block.tasks.leetgpu.challenge import MODEL, TOLERANCE, WIDTH, ChallengeCase, Entry
from gpt2block.tasks.leetgpu.request import EntryProfileRequest, Judged, JudgeRequest
from gpt2block.timing import timers
from gpt2block.timing.timers import HostTimer, StreamTimer
from gpt2block.user_kernels.python import execute
from gpt2block.worker.messages import Session

DEVIATION = 0.02  # of the matrices, and of the biases where there are any
NORM_WEIGHTS, NORM_BIASES = (0.8, 1.2), (-0.1, 0.1)
GUARD_ROWS = 256  # behind the output: more than any tile has
ADDRESSES, ADDRESS_STEP = 2**16, 64  # in floats, which keeps cudaMalloc's alignment
SIGNATURE = 'extern "C" void solve(const float* x, float* output, const float* weights, int seq_len)'

Solve = Callable[[Tensor, Tensor, Tensor, int], object]


@dataclass(frozen=True)
class Problem:
    """An entry only ever sees copies of these."""

    case: ChallengeCase
    seed: int
    x: Tensor
    weights: Tensor
    answer: Tensor

    def margin(self, output: Tensor) -> Margin:
        shares = (output.double() - self.answer).abs() / (TOLERANCE + TOLERANCE * self.answer.abs())
        token, feature = divmod(int(shares.nan_to_num(torch.inf, torch.inf).argmax()), WIDTH)
        share, found, wanted = (float(values[token, feature]) for values in (shares, output, self.answer))
        where = f"output[{token}, {feature}] is {found:.5f} for {wanted:.5f}, with seed={self.seed}"
        if output.isnan().all():
            where = "output is unwritten or all NaN"
        return Margin(self.case.name, self.case.decides, share if share < torch.inf else None, where)


class ProblemMaker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._block = new_block(MODEL, 0, device).double()

    def draw(self, case: ChallengeCase, seed: int) -> Problem:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{seed} {case.name}".encode()))
        for name, parameter in self._block.named_parameters():
            values = torch.zeros_like(parameter, dtype=torch.float32)
            if name.startswith("ln_"):
                values.uniform_(*(NORM_WEIGHTS if name.endswith("weight") else NORM_BIASES), generator=generator)
            elif name.endswith("weight") or case.biases:
                values.normal_(0, DEVIATION, generator=generator)
            parameter.copy_(values)
        x = torch.zeros(case.tokens, WIDTH, dtype=torch.float32, device=self._device)
        if not case.zero_input:
            x.uniform_(-1, 1, generator=generator)
        exact = x.double()[None]
        answer = self._block(exact, attention_mask=attention_mask(exact, causal=False))[0]
        return Problem(case, seed, x=x, weights=parameters_to_vector(self._block.parameters()).float(), answer=answer)


class Solver:
    """`solve` is called inside `with solver.turn()`."""

    def __init__(self, entry: Entry, interpreted: bool) -> None:
        self._interpreted = interpreted
        self._tf32 = False
        self.last_error: Callable[[], bytes | None] = lambda: None
        with self.turn():
            self.solve = self._from_library(entry) if entry.language == "cuda" else from_source(entry)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """An entry that turns TF32 on keeps it, and does not pass it on to the next."""
        if self._tf32 != uses_tf32():
            torch.set_float32_matmul_precision("high" if self._tf32 else "highest")
        with redirected(torch.device("cpu")) if self._interpreted else contextlib.nullcontext():
            yield
        self._tf32 = uses_tf32()

    def call(self, x: Tensor, output: Tensor, weights: Tensor) -> None:
        """From an idle device to an idle device, so the entry may use any stream."""
        wait = torch.cuda.synchronize if x.is_cuda else lambda: None
        wait()
        with self.turn():
            self.solve(x, output, weights, len(x))
        wait()

    def _from_library(self, entry: Entry) -> Solve:
        library = ctypes.CDLL(str(entry.file))
        if not hasattr(library, "solve"):
            raise UsageError(f"It does not define {SIGNATURE}.")
        library.gpt2block_last_error.restype = ctypes.c_char_p
        self.last_error = library.gpt2block_last_error
        function = library.solve
        function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int]
        function.restype = None
        return lambda x, output, weights, tokens: function(x.data_ptr(), output.data_ptr(), weights.data_ptr(), tokens)


def from_source(entry: Entry) -> Solve:
    solve: Solve | None = execute(entry.file, f"entry_{len(sys.modules)}").get("solve")
    if not callable(solve):
        raise UsageError("It does not define solve(x, output, weights, seq_len).")
    return solve


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class Checker:
    """Gives every problem's weights a new address. Then only the case that reuses one can fail for that."""

    def __init__(self) -> None:
        self._offsets = itertools.cycle(range(0, ADDRESSES * ADDRESS_STEP, ADDRESS_STEP))
        self._arena: Tensor | None = None

    def check(self, solver: Solver, problem: Problem) -> Margin:
        case = problem.case
        x = problem.x.clone()
        weights = self._place(problem.weights)
        output, guard = x.new_full((case.tokens + GUARD_ROWS, WIDTH), torch.nan).split([case.tokens, GUARD_ROWS])
        if case.reused:
            solver.call(x.neg_(), output, weights.mul_(0.5))
            x.copy_(problem.x)
            weights.copy_(problem.weights)
            output.fill_(torch.nan)
        solver.call(x, output, weights)
        margin = problem.margin(output)
        error = solver.last_error()  # reading it clears one that did no harm
        if not margin.passed and error:
            return replace(margin, where=f"{margin.where}, and CUDA says: {error.decode()}")
        if case.guarded and not (x.equal(problem.x) and weights.equal(problem.weights)):
            return replace(margin, share=None, where="it writes to x or to weights")
        if case.guarded and not guard.isnan().all():
            return replace(margin, share=None, where="it writes past the end of output")
        return margin

    def _place(self, weights: Tensor) -> Tensor:
        if self._arena is None:
            self._arena = weights.new_empty(len(weights) + ADDRESSES * ADDRESS_STEP)
        return self._arena.narrow(0, next(self._offsets), len(weights)).copy_(weights)


def judge(request: JudgeRequest, session: Session) -> None:
    maker = ProblemMaker(session.device)
    checker = Checker()
    # An entry is loaded only once `announce` has named it, so that it takes the blame if loading crashes.
    solver_of = functools.cache(lambda entry: Solver(entry, request.interprets(entry)))

    for entry, case in request.pending():
        text = f"Judging {entry.name}"
        margins = []
        for seed in request.seeds_of(entry):
            session.announce(text)
            problem = maker.draw(case, seed)
            session.announce(text, entry.name, case)
            margins.append(checker.check(solver_of(entry), problem))
        session.report(Judged(entry.name, max(margins, key=Margin.severity)))

    if not (entries := request.to_time()):
        return
    announce = functools.partial(session.announce, f"Timing {request.timed.tokens} tokens", case=request.timed)
    announce()
    problem = maker.draw(request.timed, request.job.seed)
    batches, timed = {}, {}
    for entry in entries:
        announce(entry.name)
        batch = batches[entry.name] = warm_batch(solver_of(entry), problem)
        on_device = problem.x.is_cuda and batch.keeps_stream_order()
        timed[entry.name] = StreamTimer(batch.run, batch.timer.calls, session.device) if on_device else batch.timer
        batch.poison()
    schedule = timers.BLOCKS if request.job.device else timers.ON_CPU
    timers.interleave(list(timed.items()), schedule, announce, session.read_clock)
    for name, timer in timed.items():
        judged = Judged(name, batches[name].margin())
        if judged.margin.passed:
            plain_call = estimate(timer.wall_samples) if isinstance(timer, StreamTimer) else timer.time
            judged = replace(judged, time=timer.time, plain_call=plain_call, sm_clock_mhz=timer.sm_clock_mhz)
        session.report(judged)


def entry_targets(request: EntryProfileRequest, session: Session) -> list[Target]:
    job = request.job
    targets = []
    problem = ProblemMaker(session.device).draw(request.case, job.seed)
    for variant in job.variants:
        solver = Solver(next(entry for entry in request.entries if entry.name == variant.name), interpreted=False)
        once = SolveBatch(solver, problem, 1).timer
        steady = warm_batch(solver, problem).timer
        capture = Capture(variant.name, "stream" if job.device else "cpu", BATCHES, steady.calls)
        targets.append(Target(capture, once, None if job.profile == "ncu" else steady))
    return targets


class SolveBatch:
    """Calls made back to back, each with its own copy of the weights, so that none finds them in the L2 cache.

    An entry takes no stream, so no CUDA graph can capture them.
    """

    def __init__(self, solver: Solver, problem: Problem, calls: int) -> None:
        self._solver = solver
        self._problem = problem
        self._x = problem.x.clone()
        self._buffers = [(torch.full_like(self._x, torch.nan), problem.weights.clone()) for _ in range(calls)]
        self.timer = HostTimer(self.run, calls, self._x.device)
        self.timer.wait()

    def run(self) -> None:
        with self._solver.turn():
            for output, weights in self._buffers:
                self._solver.solve(self._x, output, weights, len(self._x))

    def keeps_stream_order(self) -> bool:
        """Whether events on the default stream enclose all the work: none starts before x is there, or ends late."""
        wall_us = self.timer.measure() * self.timer.calls
        self._x.fill_(torch.nan)
        self.poison()
        timers.hold_stream(wall_us)
        self._x.copy_(self._problem.x)
        self.run()
        last, first = self._buffers[-1][0].clone(), self._buffers[0][0].clone()
        self.timer.wait()
        return self._problem.margin(first).passed and self._problem.margin(last).passed

    def poison(self) -> None:
        for output, _ in self._buffers:
            output.fill_(torch.nan)
        self.timer.wait()

    def margin(self) -> Margin:
        return max((self._problem.margin(output) for output, _ in self._buffers), key=Margin.severity)


def warm_batch(solver: Solver, problem: Problem) -> SolveBatch:
    """One that has run once. A slow entry gets fewer calls."""
    batch = SolveBatch(solver, problem, 1)
    batch.timer.measure()
    if problem.x.is_cuda:
        calls = int(timers.LONGEST_HOLD_US / batch.timer.measure())
        batch = SolveBatch(solver, problem, min(max(calls, 1), timers.LAYERS))
        batch.timer.measure()
    return batch
