"""Renders what is known about a wrong output, for the terminal and for the page."""

from collections.abc import Iterator

from rich.text import Text

from gpt2block.results.run import MARKS, Diagnosis

STYLES = {MARKS["none"]: "dim", MARKS["some"]: "yellow", MARKS["most"]: "red", MARKS["NaN"]: "magenta"}
LEGEND = "{none} right  {some} some wrong  {most} most wrong  {NaN} NaN or infinite".format(**MARKS)


def render(diagnosis: Diagnosis) -> Iterator[Text]:
    (batch, seq, features), (row, token, feature) = diagnosis.shape, diagnosis.worst
    got = "NaN or infinity" if diagnosis.got is None else f"{diagnosis.got:.7g}"
    place = f"row {row}, token {token}, feature {feature}"
    yield Text(f"  Worst element: {place}. Got {got}, expected {diagnosis.expected:.7g}.")
    yield from (Text(f"  {pattern}") for pattern in diagnosis.patterns)
    starts = (divmod(line * diagnosis.cell[0], seq) for line in range(len(diagnosis.picture)))
    labels = [f"row {row}, token {token}" if batch > 1 else f"token {token}" for row, token in starts]
    margin, last = max(map(len, labels)) + 2, str(features - 1)
    yield Text(f"\n{'feature':>{margin}} 0 {last:>{max(len(diagnosis.picture[0]) - 2, 0)}}", "dim")
    for label, line in zip(labels, diagnosis.picture, strict=True):
        yield Text.assemble((f"{label:>{margin}} ", "dim"), *((mark, STYLES[mark]) for mark in line))
    yield Text(f"{'':{margin}} {LEGEND}\n", "dim")


def plain(diagnosis: Diagnosis) -> str:
    return "\n".join(line.plain for line in render(diagnosis)).rstrip()
