"""A result's place in a series of attempts. The names of these fields are part of `result.json`."""

from dataclasses import dataclass, field

from gpt2block.results.job import Positive
from gpt2block.results.run import Size


@dataclass(frozen=True)
class Change:
    earlier_us: Positive
    ratio: Positive  # how many times as fast the new attempt is
    significant: bool  # more than noise


@dataclass(frozen=True)
class Comparison:
    """Of the candidate with that of an earlier attempt."""

    number: Size
    block: Change
    spans: dict[str, Change] = field(default_factory=dict)  # those that both have, by their steps as in `ln_1+qkv`


@dataclass(frozen=True)
class Attempt:
    series: str  # the name of the folder that holds its attempts
    number: Size  # from 1
    # Among the earlier attempts that were timed on the same case and device:
    last: Comparison | None = None
    best: Comparison | None = None
