"""The challenge's rules, and the checks that we add to them."""

from dataclasses import dataclass
from pathlib import Path

from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.results.job import Model

STARTERS = Path(__file__).with_name("starters")
MODEL = Model("random", GPT2Architecture())
WIDTH = MODEL.hparams.width
TOLERANCE = 1e-3  # both absolute and relative, on every element
TIMED_TOKENS, MOST_TOKENS = 1024, 4096
CHECKED_TOKENS = (1, 2, 4, 16, 30, 64, 100, 128, 256)


@dataclass(frozen=True)
class ChallengeCase:
    name: str
    tokens: int
    decides: bool = False  # it is one of the challenge's own cases; any other can only warn
    gates_timing: bool = False  # an entry that gets it wrong is given no time
    zero_input: bool = False
    biases: bool = False  # the challenge leaves those of the linear layers at zero
    reused: bool = False  # a call with other values in the same buffers comes first
    guarded: bool = False  # the inputs and the memory past the output must be left alone


CASES = (
    *(ChallengeCase("1 token" if count == 1 else f"{count} tokens", count, decides=True) for count in CHECKED_TOKENS),
    ChallengeCase("4 tokens of zeros", 4, decides=True, zero_input=True),
)
EXTRAS = (
    ChallengeCase("non-zero biases", 128, biases=True),
    ChallengeCase("new weights, same address", 128, gates_timing=True, reused=True),
    ChallengeCase("inputs and bounds", 77, guarded=True),
    ChallengeCase(f"{TIMED_TOKENS} tokens", TIMED_TOKENS, gates_timing=True),
    ChallengeCase(f"{MOST_TOKENS} tokens", MOST_TOKENS),
)
TIMED = ChallengeCase("timed calls", TIMED_TOKENS, gates_timing=True)
