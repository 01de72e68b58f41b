"""In the worker: draws inputs as the challenge does, loads an entry, and checks it against Hugging Face in float64."""

import contextlib
import ctypes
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
from gpt2block.results.run import Margin
from gpt2block.tasks.leetgpu.challenge import MODEL, TOLERANCE, WIDTH, ChallengeCase, Entry
from gpt2block.user_kernels.python import execute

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
        with interpreter() if self._interpreted else contextlib.nullcontext():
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


def interpreter() -> contextlib.AbstractContextManager[None]:
    from gpt2block.native.triton_launch import redirected  # Triton is slow to import

    return redirected(torch.device("cpu"))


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
