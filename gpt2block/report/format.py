"""How numbers, stages and changes are put, in the terminal, on the page and in the charts alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpt2block.core.family import STAGES
from gpt2block.results.stats import SpeedUp


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 1 else f"{value:.2g}"


def fine(value: float) -> str:
    """For the ends of an interval, which often round to the same `figure`."""
    return f"{value:.2f}" if abs(value) < 100 else figure(value)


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
