"""How numbers, stages and changes are put, on the page and in the charts alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpt2block.contract import STAGE_OF, STAGES
from gpt2block.figures import figure
from gpt2block.timing.estimate import SpeedUp


def fine(value: float) -> str:
    """For the ends of an interval, which often round to the same `figure`."""
    return f"{value:.2f}" if abs(value) < 100 else figure(value)


def stages_of(steps: Iterable[str]) -> tuple[str, ...]:
    return tuple(STAGE_OF[step] for step in steps)


def stage_name(stages: Sequence[str]) -> str:
    return "whole block" if set(stages) >= set(STAGES) else "+".join(stages) or "no stage"


def change(gain: SpeedUp) -> str:
    if not gain.significant:
        return "no change"
    return f"{gain.ratio:.2f}× faster" if gain.ratio > 1 else f"{1 / gain.ratio:.2f}× slower"


def spelled(value: Any) -> str:
    """A setting's value as the command line takes it."""
    return "default" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def assignments(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spelled(value)}" for key, value in settings.items())
