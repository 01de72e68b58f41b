"""The challenge's rules, and the checks that we add to them. Importing this does not import PyTorch."""

from dataclasses import dataclass

WIDTH, INNER = 768, 3072
TOLERANCE = 1e-3  # both absolute and relative, on every element
TIMED_TOKENS, MOST_TOKENS = 1024, 4096
CHECKED_TOKENS = (1, 2, 4, 16, 30, 64, 100, 128, 256)


@dataclass(frozen=True)
class Trial:
    name: str
    tokens: int
    decides: bool = False  # it is one of the challenge's own cases; any other can only warn
    vouches: bool = False  # an entry that gets it wrong is given no time
    zero_input: bool = False
    biases: bool = False  # the challenge leaves those of the linear layers at zero
    reused: bool = False  # a call with other values in the same buffers comes first
    guarded: bool = False  # the inputs and the memory past the output must be left alone


CASES = (
    *(Trial(f"{tokens} token{'s' * (tokens > 1)}", tokens, decides=True) for tokens in CHECKED_TOKENS),
    Trial("4 tokens of zeros", 4, decides=True, zero_input=True),
)
EXTRAS = (
    Trial("non-zero biases", 128, biases=True),
    Trial("new weights, same address", 128, vouches=True, reused=True),
    Trial("inputs and bounds", 77, guarded=True),
    Trial(f"{TIMED_TOKENS} tokens", TIMED_TOKENS, vouches=True),
    Trial(f"{MOST_TOKENS} tokens", MOST_TOKENS),
)
TIMED = Trial("timed calls", TIMED_TOKENS, vouches=True)
