"""The lines of a kernel's source at which Nsight Compute sampled most warps, from the source page of its report."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpt2block.native import tools
from gpt2block.results.run import SourceLine

SHOWN = 3
LONGEST_TEXT = 200
SEPARATOR = '","'
FILE, LINE, ADDRESS, SAMPLES = "File Path", "Line No", "Address", "# Samples"
STALL_NAMES = {  # where this page's differ from the metrics'
    "long_sb": "long_scoreboard",
    "short_sb": "short_scoreboard",
    "lg": "lg_throttle",
    "mio": "mio_throttle",
    "tex": "tex_throttle",
    "math": "math_pipe_throttle",
    "imc": "imc_miss",
    "no_inst": "no_instruction",
    "dispatch": "dispatch_stall",
    "sleep": "sleeping",
}


def export(report: Path, launch: int, limit: float) -> str:
    """One launch at a time, since the page does not say where one ends and the next begins."""
    page = "--csv", "--page=source", "--print-source=cuda,sass", "--print-units=base"
    only = f"--launch-skip={launch}", "--launch-count=1"
    return tools.run("ncu", "--import", report.absolute(), *page, *only, limit=limit).output


def hottest(page: str) -> tuple[SourceLine, ...]:
    """There are none for a kernel without line information, such as a library's."""
    by_instruction: dict[str, int] = {}
    by_line: Counter[tuple[str, int, str]] = Counter()
    stalls: dict[tuple[str, int, str], Counter[str]] = {}
    for file, text, row in rows_of(page):
        if not row[LINE].isdecimal():
            by_instruction[row.get(ADDRESS, "")] = count(row.get(SAMPLES, ""))
            continue
        place = file, int(row[LINE]), text
        by_line[place] += count(row.get(SAMPLES, ""))
        stalls.setdefault(place, Counter()).update(stalls_of(row))
    if not (total := sum(by_instruction.values())):
        return ()
    return tuple(
        SourceLine(
            file=PurePosixPath(file).name,
            line=line,
            text=text[:LONGEST_TEXT],
            samples_pct=round(100 * samples / total, 1),
            stall=next((name for name, _ in (+stalls[file, line, text]).most_common(1)), None),
        )
        for (file, line, text), samples in (+by_line).most_common(SHOWN)
    )


def rows_of(page: str) -> Iterator[tuple[str, str, dict[str, str]]]:
    """The file, the source text and the cells of each line, and of each instruction under it.

    It is not quite CSV: ncu leaves quotes and carriage returns in the source text. So cells count from the right.
    """
    file = ""
    columns: list[str] = []
    for line in page.replace("\r", "").split("\n"):
        cells = line.removeprefix('"').removesuffix('"').split(SEPARATOR)
        if cells[0] == FILE:
            file = cells[-1]
        elif cells[0] == LINE:
            columns = cells[2:]
        elif columns and len(cells) >= len(columns) + 2:
            text = " ".join(SEPARATOR.join(cells[1 : -len(columns)]).split())
            yield file, text, {LINE: cells[0], **dict(zip(columns, cells[-len(columns) :], strict=True))}


def stalls_of(row: dict[str, str]) -> dict[str, int]:
    names = {column: column.removeprefix("stall_") for column in row if column.startswith("stall_")}
    return {
        STALL_NAMES.get(name, name): count(row[column])
        for column, name in names.items()
        if name.isidentifier() and name != "selected"
    }


def count(cell: str) -> int:
    digits = cell.replace(",", "")
    return int(digits) if digits.isdecimal() else 0
