"""How numbers, stages, changes and diagnoses are put, in the terminal, on the page and in the charts alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from gpt2block.core.family import STAGES
from gpt2block.results.run import MARKS, Diagnosis
from gpt2block.results.stats import SpeedUp

STYLES = {MARKS["none"]: "dim", MARKS["some"]: "yellow", MARKS["most"]: "red", MARKS["NaN"]: "magenta"}
LEGEND = "{none} right  {some} some wrong  {most} most wrong  {NaN} NaN or infinite".format(**MARKS)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 1 else f"{value:.2g}"


def fine(value: float) -> str:
    """For the ends of an interval, which often round to the same `figure`."""
    return f"{value:.2f}" if abs(value) < 100 else figure(value)


def stage_name(stages: Sequence[str]) -> str:
    return "whole block" if set(stages) >= set(STAGES) else "+".join(stages) or "no stage"


def faster_or_slower(ratio: float) -> str:
    return f"{ratio:.2f}× faster" if ratio > 1 else f"{1 / ratio:.2f}× slower"


def change(gain: SpeedUp) -> str:
    return faster_or_slower(gain.ratio) if gain.significant else "no change"


def spelled(value: Any) -> str:
    """A setting's value as the command line takes it."""
    return "default" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def assignments(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spelled(value)}" for key, value in settings.items())


def diagnosis_lines(diagnosis: Diagnosis) -> Iterator[Text]:
    batch, seq, features = diagnosis.shape
    row, token, feature = diagnosis.worst
    got = "NaN or infinity" if diagnosis.got is None else f"{diagnosis.got:.7g}"
    place = f"row {row}, token {token}, feature {feature}"
    yield Text(f"  Worst element: {place}. Got {got}, expected {diagnosis.expected:.7g}.")
    yield from (Text(f"  {pattern}") for pattern in diagnosis.patterns)
    starts = (divmod(line * diagnosis.cell[0], seq) for line in range(len(diagnosis.picture)))
    labels = [f"row {row}, token {token}" if batch > 1 else f"token {token}" for row, token in starts]
    margin = max(map(len, labels)) + 2
    yield Text(f"\n{'feature':>{margin}} 0 {features - 1:>{max(len(diagnosis.picture[0]) - 2, 0)}}", "dim")
    for label, line in zip(labels, diagnosis.picture, strict=True):
        yield Text.assemble((f"{label:>{margin}} ", "dim"), *((mark, STYLES[mark]) for mark in line))
    yield Text(f"{'':{margin}} {LEGEND}\n", "dim")


def diagnosis_text(diagnosis: Diagnosis) -> str:
    return "\n".join(line.plain for line in diagnosis_lines(diagnosis)).rstrip()
