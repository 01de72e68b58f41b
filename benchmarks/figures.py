"""The docs' tables, made from the stored results."""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich.console import Console

from benchmarks.runs import FP8, INT4, JUDGED, LLAMA, PERPLEXITIES, PRINTED, PROFILES, ROOT, TUTORIAL, WORKLOADS
from gpt2block.report.load import LabelledResult, load
from gpt2block.report.terminal import table as terminal
from gpt2block.report.terminal.console import PIPED_WIDTH
from gpt2block.results.run import Run
from gpt2block.tasks.ladder.ladders import LADDERS
from gpt2block.tasks.ladder.table import CounterChange, movement, percent

ESTIMATE = PROFILES / "b200-estimate.csv"  # what benchmarks/blackwell/estimate.py prints
PAGES = (
    ROOT / "README.md",
    TUTORIAL,
    ROOT / "docs/results.md",
    ROOT / "docs/guide/paged-cache.md",
    ROOT / "docs/guide/int4.md",
    ROOT / "docs/internals/blackwell.md",
    *(ROOT / f"docs/ladder/{n.replace('_', '-')}.md" for n in LADDERS),
)
BLOCKS = {  # the runs of whole blocks, each with the baseline that it is shown against
    **dict.fromkeys([*WORKLOADS, *LLAMA], "libs"),
    **dict.fromkeys([*FP8, *INT4], "libs in 16 bits"),
    "llama_serve": "libs on a dense cache",
}
WORKLOAD_OF = {"prefill": "prefill", "pytorch": "prefill", "decode": "decode", "leetgpu": "leetgpu"}
SLOT = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    titles, *lines = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return titles + "|---" * len(header) + "|\n" + "".join(lines)


def pivot(title: str, cells: Iterable[tuple[str, str, str]]) -> str:
    """Each cell has its row, its column and its text. Both keep the order in which they first come."""
    texts = {(row, column): text for row, column, text in cells}
    rows, columns = map(dict.fromkeys, zip(*texts, strict=True))
    return table((title, *columns), ([row, *(texts.get((row, column), "") for column in columns)] for row in rows))


def with_share(row: dict[str, str]) -> str:
    return f"{float(row['us']):,.1f} ({float(row['share']):.0%})"


def rows_of(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


def results(card: Path, *names: str) -> dict[str, LabelledResult]:
    return {name: load([card / name])[0] for name in names if (card / name).exists()}


def micros(result: LabelledResult, name: str) -> float:
    return next(run.time.median_us for run in result.runs if run.name == name and run.time)


def headline(card: Path, names: Iterable[str] = WORKLOADS, title: str = "`workload`") -> str:
    def row(name: str, result: LabelledResult) -> list[str]:
        ours, theirs = micros(result, "fused"), micros(result, BLOCKS[name])
        rates, case = result.candidate.rates, result.case
        shape = f"{case.batch} × {case.seq} × {result.hparams.width}"
        behind = f", behind {case.context}" if case.context else ""
        times = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}×"
        return [f"`{name}`", shape + behind, *times, f"{rates.tflops:.0f}" if rates else ""]

    header = title, "batch × seq × width", "`fused` µs", "`libs` µs", "Speed-up", "TFLOP/s"
    return table(header, (row(*stored) for stored in results(card, *names).items()))


def implementations(card: Path) -> str:
    """Of two runs on one workload, the first counts."""
    cells: dict[tuple[str, str], str] = {}
    for name, result in results(card, *WORKLOAD_OF).items():
        for run in result.runs:
            if run.time and run.plain_call:
                times = f"{run.time.median_us:.1f} ({run.plain_call.median_us:,.0f})"
                cells.setdefault((f"`{run.name}`", f"`{WORKLOAD_OF[name]}`"), times)
    return pivot("`impl`, µs (as a plain call)", ((*place, times) for place, times in cells.items()))


def generate_calls(card: Path, name: str = "generate_calls", title: str = "`model.generate`") -> str:
    if not (card / name).exists():
        return not_stored(name)
    rows = rows_of(card / name / PRINTED)
    cells = ((row["call"], row["contender"].capitalize(), f"{float(row['tokens_per_s']):,.0f}") for row in rows)
    return pivot(f"{title}, tokens/s", cells)


def operators(card: Path) -> str:
    every = rows_of(card / "operators" / PRINTED)
    largest = {row["operator"]: row["size"] for row in every}
    rows = (row for row in every if row["size"] == largest[row["operator"]])
    cells = ((f"`{row['operator']}`, {row['size']}", f"`{row['contender']}`", with_share(row)) for row in rows)
    return pivot("Operator, µs (share of the bandwidth)", cells)


def operators_in_model(card: Path) -> str:
    rows = rows_of(card / "operators_smollm2" / PRINTED)
    return table(
        ("SmolLM2's body on 1024 tokens", "µs"), ([row["forward"], f"{float(row['us']):,.0f}"] for row in rows)
    )


def paged(card: Path) -> str:
    rows = [(row["case"].split(", ", 1), row) for row in rows_of(card / "paged" / PRINTED)]
    (largest, _), _ = rows[-1]
    cells = ((size, row["contender"], with_share(row)) for (heads, size), row in rows if heads == largest)
    return pivot(f"Paged attention, heads {largest}: rows × keys, µs (share of the bandwidth)", cells)


def sweep(name: str, what: str) -> str:
    if not (plot := PROFILES / "h100" / name / "sweep.png").exists():
        return not_stored(name)
    return f"![{what}](../../{plot.relative_to(ROOT)})\n"


def int4(card: Path) -> str:
    rows = rows_of(card / "int4" / PRINTED)
    layer = "{inputs} × {outputs}"
    largest = layer.format(**rows[-1])
    cells = (
        (row["rows"], row["contender"], f"{float(row['us']):.1f}") for row in rows if layer.format(**row) == largest
    )
    return pivot(f"Four-bit weights of {largest}: rows, µs", cells)


def perplexities(card: Path) -> str:
    def row(result: LabelledResult) -> list[str]:
        found = result.candidate.all_layers
        assert found
        figures = found.unquantised_perplexity, found.ours.perplexity
        return [f"{result.checkpoint.name}, `{result.case.precision.setting}`", *(f"{each:.1f}" for each in figures)]

    return table(
        ("Perplexity on the bundled text", "Stock", "Quantised"), map(row, results(card, *PERPLEXITIES).values())
    )


def masked(card: Path) -> str:
    def cells(row: dict[str, str]) -> list[str]:
        times = (f"{float(row[key]):,.1f}" if row[key] else "" for key in ("us", "unmasked_us"))
        return [row["call"], *times, f"{row['ratio']}×" if row["ratio"] else ""]

    header = "`fused` with padding or a cache", "µs", "Unmasked, µs", "Ratio"
    return table(header, map(cells, rows_of(card / "masked" / PRINTED)))


def entries(card: Path) -> str:
    def row(run: Run) -> list[str]:
        share, case = max((margin.share, margin.trial) for margin in run.cases or () if margin.share is not None)
        name = f"`{run.name}`, for `{run.target}`" if run.target else f"`{run.name}`"
        return [name, f"{run.time.median_us:.1f}" if run.time else "", f"{share:.3f}, in {case}", str(run.seeds)]

    header = "LeetGPU entry", "µs", "Worst error, of 1 allowed", "Seeds"
    return table(header, (row(result.candidate) for result in results(card, *JUDGED).values()))


def waits(card: Path) -> str:
    rows = [row for name in ("waits", "saves") if (card / name).exists() for row in rows_of(card / name / PRINTED)]
    return table(("Waiting for", "Time"), ([row["what"], f"{row['time']} {row['unit']}"] for row in rows))


TABLES: dict[tuple[str, ...], Callable[[Path], str]] = {  # each is shown if one of its runs is stored
    tuple(BLOCKS): lambda card: headline(card, BLOCKS, "Run"),
    tuple(WORKLOAD_OF): implementations,
    ("masked",): masked,
    ("paged",): paged,
    ("int4",): int4,
    tuple(PERPLEXITIES): perplexities,
    ("generate_calls",): generate_calls,
    ("generate_smollm2",): lambda card: generate_calls(card, "generate_smollm2", "SmolLM2's `generate`"),
    ("operators",): operators,
    ("operators_smollm2",): operators_in_model,
    tuple(JUDGED): entries,
    ("waits", "saves"): waits,
}
IN_FULL = {  # runs of which the page shows a part, or nothing
    "paged": "paged attention",
    "int4": "four-bit layers",
    "operators": "operators",
    "decode_shapes": "decode by width, batch and `launch`",
    "kernels": "kernels alone",
    "generate": "`task=generate`",
    "counters": "`fused`'s counters",
}


def details(card: Path) -> str:
    first = next(iter(results(card, *WORKLOADS).values()))
    versions = ", ".join(f"{name} {version}" for name, version in first.versions.items())
    parts = [f"### {first.device.name}\n\nWith {versions}.\n"]
    parts += [draw(card) for names, draw in TABLES.items() if any((card / name).exists() for name in names)]
    stored = (name for name in IN_FULL if (card / name).exists())
    if links := [f"[{IN_FULL[name]}](../profiles/{card.name}/{name})" for name in stored]:
        parts.append(f"Stored in full: {', '.join(links)}.\n")
    return "\n".join(parts)


def not_stored(name: str) -> str:
    return f"No result is stored for this run. `make profiles ARGS={name}` measures one.\n"


def ladder(name: str) -> str:
    """The chart, and a table of the ladder's first stage."""
    folder = PROFILES / "h100/ladder" / name
    if not folder.exists():
        return not_stored(f"ladder/{name}")
    rows = rows_of(folder / "ladder.csv")
    counters = {step.name: step.counter for step in LADDERS[name].steps}

    def cells(row: dict[str, str]) -> list[str]:
        counter = counters.get(row["rung"])
        before, after = (float(row[key]) if row[key] else None for key in ("counter_before", "counter_after"))
        moved = movement(CounterChange(counter, before, after)) if counter else ""
        return [f"`{row['rung']}`", f"{float(row['median_us']):,.1f}", percent(float(row["library_share"])), moved]

    stage = rows[0]["stage"]
    header = f"Rung, {stage} on an H100", "µs", "Share of the library's speed", "Counter"
    chart = f"![{LADDERS[name].title}, rung by rung](../../{folder.relative_to(ROOT)}/ladder.png)\n\n"
    return chart + table(header, (cells(row) for row in rows if row["stage"] == stage and row["median_us"]))


def estimate() -> str:
    workloads: dict[str, dict[str, float]] = {}
    for row in rows_of(ESTIMATE):
        workloads.setdefault(row["workload"], {})[row["kernel"]] = float(row["estimated_us"])
    names = max(workloads.values(), key=len)
    rows = (
        [
            f"`{workload}`",
            *(f"{times[name]:.1f}" if name in times else "" for name in names),
            f"{sum(times.values()):.0f}",
        ]
        for workload, times in workloads.items()
    )
    return table(("`fused` on a B200, estimated µs", *(f"`{name}`" for name in names), "Block"), rows)


def as_printed(name: str) -> str:
    """The run's table, as the terminal shows it."""
    folder = PROFILES / "h100" / name
    if not folder.exists():
        return not_stored(name)
    console = Console(file=(text := io.StringIO()), width=PIPED_WIDTH)
    console.print(terminal.table_of(terminal.rows_of(load([folder])[0]), terminal.COLUMNS, left=("", "verdict")))
    lines = "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")
    return f"```\n{lines}\n```\n"


def refreshed(page: Path) -> str:
    """The page, with what lies between `<!-- figures: NAME -->` and `<!-- end -->` made from `profiles/`."""
    cards = [card for card in sorted(PROFILES.iterdir()) if card.name != "runs" and results(card, *WORKLOADS)]
    figures: dict[str, Callable[[], str]] = {
        "headline": lambda: headline(PROFILES / "h100"),
        "generation": lambda: generate_calls(PROFILES / "h100"),
        "tutorial": lambda: as_printed("tutorial"),
        "cards": lambda: "\n".join(map(details, cards)),
        "estimate": estimate,
        "paged_sweep": lambda: sweep("paged_sweep", "Time and share of the bandwidth"),
        "int4_sweep": lambda: sweep("int4_sweep", "The speed-up over bf16, by rows"),
        **{name: functools.partial(ladder, name) for name in LADDERS},
    }
    return SLOT.sub(lambda slot: f"{slot[1]}\n{figures[slot[2]]()}\n{slot[3]}", page.read_text(encoding="utf-8"))
