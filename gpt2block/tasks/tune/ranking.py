"""Puts a tuning's runs in order, and shows them: the table, the causes of those that failed, and the winner."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Group
from rich.text import Text

from gpt2block.report.format import change, figure
from gpt2block.report.terminal import table
from gpt2block.results.result import Result
from gpt2block.results.run import SCREENED, Run
from gpt2block.results.stats import speed_up
from gpt2block.tasks.tune.search import fastest_first

DEFAULT = "default"
COLUMNS = ("#", "", "verdict", "error", "µs", "±", "stage µs", "vs default", "vs best", "TFLOP/s", "note")
DISPENSABLE = ("TFLOP/s", "error", "stage µs", "±")
CAUSE_LINES = 8


@dataclass(frozen=True)
class Ranking:
    final: Sequence[Run]  # the best combinations and the default, from the fastest down
    screened: Sequence[Run]
    failed: Sequence[Run]  # the wrong ones first
    baselines: Sequence[Run]
    default: Run

    @classmethod
    def of(cls, runs: Mapping[str, Run], default: str, combinations: Sequence[str]) -> "Ranking":
        tried = [runs[name] for name in combinations]
        timed = [run for run in tried if run.verdict == "pass"]
        finalists = [run for run in timed if SCREENED not in run.notices]
        return cls(
            final=fastest_first([*finalists, runs[default]]) if finalists else [],
            screened=sorted((run for run in timed if SCREENED in run.notices), key=lambda run: run.median_us or 0),
            failed=sorted((run for run in tried if run.verdict != "pass"), key=lambda run: run.verdict != "fail"),
            baselines=[run for name, run in runs.items() if name != default and name not in combinations],
            default=runs[default],
        )

    @property
    def winner(self) -> Run | None:
        """None unless a combination reached the end of the final."""
        return self.final[0] if self.final else None

    @property
    def runs(self) -> list[Run]:
        """For `result.json`. The first is its candidate, and so decides the exit status."""
        ordered = (*self.final, *self.failed, *self.screened, self.default, *self.baselines)
        return list({run.name: run for run in ordered}.values())


def render(ranking: Ranking, result: Result, labels: Mapping[str, str], steps: Collection[str], width: int) -> Group:
    """`labels` has each combination's values, by its name. `steps` are those whose tunables were tried."""
    labels = {run.name: run.name for run in ranking.baselines} | {ranking.default.name: DEFAULT, **labels}
    ranked = (run for run in (*ranking.final, *ranking.screened) if run is not ranking.default)
    places = {run.name: str(place) for place, run in enumerate(ranked, 1)}
    others = [run for run in (ranking.default, *ranking.baselines) if run not in ranking.final]
    notes: dict[tuple[str, str], str] = {}  # many combinations share a cause, so each is given once under a number
    rows: list[table.Row] = []
    for group in filter(None, (ranking.final, ranking.screened, ranking.failed, others)):
        rows.append({})
        for run in group:
            marks = "".join(notes.setdefault(note, f"[{len(notes) + 1}]") for note in notes_of(run))
            names = {"#": Text(places.get(run.name, "")), "": Text(labels[run.name]), "note": Text(marks)}
            rows.append(table.run_row(run, None) | names | comparisons(run, ranking, steps))
    return Group(
        table.heading(result),
        Text(f"Tuning {ranking.default.name}"),
        table.table_of(rows[1:], COLUMNS, left=("", "verdict"), dispensable=DISPENSABLE, width=width),
        *legend(ranking, steps),
        *(Text.assemble((f"{mark} ", colour), text) for (text, colour), mark in notes.items()),
        *conclusion(ranking, labels),
    )


def comparisons(run: Run, ranking: Ranking, steps: Collection[str]) -> table.Row:
    """Only runs that were timed interleaved are compared."""
    row = {}
    if microseconds := stage_time(run, steps):
        row["stage µs"] = Text(figure(microseconds))
    if SCREENED in run.notices:
        return row | {"vs best": Text("screened out", "dim")}
    for column, other in {"vs default": ranking.default, "vs best": ranking.winner}.items():
        if other and other is not run and (gain := speed_up(run, other)):
            row[column] = Text(change(gain) if gain.significant else "within noise")
    return row


def stage_time(run: Run, steps: Collection[str]) -> float:
    """Of the spans that hold any of these steps, unless that is all of them."""
    spans = [span for span in run.spans if set(span.steps) & set(steps)]
    return sum(span.time.median_us for span in spans if span.time) if len(spans) < len(run.spans) else 0


def legend(ranking: Ranking, steps: Collection[str]) -> list[Text]:
    if not (winner := ranking.winner):
        return []
    meanings = {"µs ±": f"{table.method(winner)}: median, 95% interval. The ranking is by this"}
    if stage_time(winner, steps):
        meanings["stage µs"] = "the tuned stages, timed alone"
    if ranking.screened:
        meanings["screened"] = "slower than the best so far when timed with them, so left out of the final above"
    return table.legend_of(meanings)


def notes_of(run: Run) -> list[tuple[str, str]]:
    """Its cause and its notices, each with a colour."""
    causes = [(shortened(run.reason), table.COLOURS[run.verdict])] if run.reason else []
    return causes + [(notice, "yellow") for notice in run.notices if notice != SCREENED]


def shortened(reason: str) -> str:
    lines = [line for line in reason.splitlines() if line.strip()]
    rest = ["(result.json has the rest.)"] if len(lines) > CAUSE_LINES else []
    return "\n".join(lines[:CAUSE_LINES] + rest)


def conclusion(ranking: Ranking, labels: Mapping[str, str]) -> Iterator[Text]:
    if not (winner := ranking.winner):
        none = "No finalist passed the final" if ranking.screened else "No combination passed"
        yield Text(f"\n{none}, so there is no winner.", "bold red")
        return
    gain = speed_up(winner, ranking.default)
    if winner is ranking.default:
        verdict = "The default has the best time."
    elif gain and gain.significant:
        verdict = f"{labels[winner.name]} wins, {change(gain)} than the default."
    else:
        verdict = f"{labels[winner.name]} has the best time."
    yield Text(f"\n{verdict}", "bold")
    leads = {labels[run.name]: speed_up(winner, run) for run in ranking.final[1:]}
    if level := [label for label, lead in leads.items() if lead and not lead.significant]:
        yield Text(f"Within noise of it: {'; '.join(level)}.", "yellow")
