"""Measures the reference runs on this machine's card into `profiles/<card>/`, and rewrites the docs' figures.

python benchmarks/reference.py              every run
python benchmarks/reference.py short xl     only these
python benchmarks/reference.py --figures    no run: only the figures, from the results that are there
"""

import argparse
import csv
import functools
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from gpt2block.report.load import LabelledResult, load
from gpt2block.tasks.ladder.ladders import LADDERS
from gpt2block.tasks.ladder.table import CounterChange, movement, percent
from gpt2block.worker import devices

ROOT = Path(__file__).resolve().parents[1]
PROFILES = ROOT / "profiles"
PAGES = (
    ROOT / "README.md",
    ROOT / "docs/results.md",
    *(ROOT / f"docs/ladder/{n.replace('_', '-')}.md" for n in LADDERS),
)
WORKLOADS = {
    "prefill": "impl=fused model=random vs=libs,eager,cuda,triton profile=nsys",
    **{name: f"impl=fused model=random workload={name}" for name in ("short", "batch", "xl")},
}
RUNS = {
    **WORKLOADS,
    "pytorch": "impl=fused model=random vs=hf,compile",
    "counters": "impl=fused model=random vs=none profile=ncu",
    "tiles": "impl=fused model=random launch=single vs=fused profile=tiles",
    "decode": "impl=fused model=random workload=decode",
    **{f"ladder/{name}": f"task=ladder ladder={name} model=random profile=ncu" for name in LADDERS},
    "ladder/layernorm": "task=ladder ladder=layernorm model=random profile=ncu batch=64",  # too large for the L2 cache
}
# The profilers' own files hold paths and the environment.
KEPT = ("result.json", "timeline.png", "tiles.png", "ladder.png", "ladder.csv")
SLOT = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def card_folder() -> Path:
    """`NVIDIA H100 80GB HBM3` gives `h100`, `NVIDIA H100 PCIe` `h100-pcie`, and `GeForce RTX 4090` `rtx4090`."""
    if not (visible := devices.visible()):
        sys.exit("There is no GPU here to measure. --figures rewrites the docs from profiles/ without one.")
    name = visible[0].name.lower()
    model = re.search(r"(rtx )?[a-z]*\d+( ti| super| pcie| nvl)?", name)
    return PROFILES / re.sub(r"\W+", "-", (model[0] if model else name).replace("rtx ", "rtx"))


def measure(name: str, folder: Path) -> bool:
    """A run that fails leaves the earlier result alone."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / name  # task=ladder adds the ladder's name itself
        typed = [*shlex.split(RUNS[name]), f"out={Path(scratch) / Path(name).parts[0]}"]
        if subprocess.run([sys.executable, ROOT / "run.py", *typed]).returncode:
            return False
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in (out / kept for kept in KEPT):
            if file.exists():
                shutil.copy(file, folder / name)
    return True


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def micros(result: LabelledResult, name: str) -> float:
    return next(run.time.median_us for run in result.runs if run.name == name and run.time)


def headline(stored: dict[str, LabelledResult]) -> str:
    def row(name: str) -> list[str]:
        result = stored[name]
        ours, theirs = micros(result, "fused"), micros(result, "libs")
        rates = result.candidate.rates
        shape = f"{result.case.batch} × {result.case.seq} × {result.hparams.width}"
        times = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}×"
        return [f"`{name}`", shape, *times, f"{rates.tflops:.0f}" if rates else ""]

    header = "`workload`", "batch × seq × width", "`fused` µs", "`libs` µs", "Speed-up", "TFLOP/s"
    return table(header, (row(name) for name in WORKLOADS if name in stored))


def details(stored: dict[str, LabelledResult]) -> str:
    first = next(iter(stored.values()))
    versions = ", ".join(f"{name} {version}" for name, version in first.versions.items())
    parts = [f"### {first.device.name}\n\nWith {versions}.\n", headline(stored)]
    if "prefill" in stored:
        also = stored["pytorch"].runs[1:] if "pytorch" in stored else ()
        rows = (
            [f"`{run.name}`", f"{run.time.median_us:.1f}", f"{run.plain_call.median_us:.0f}"]
            for run in (*stored["prefill"].runs, *also)
            if run.time and run.plain_call
        )
        parts.append(table(["`impl` on `prefill`", "µs", "Plain call, µs"], rows))
    return "\n".join(parts)


def ladder(name: str) -> str:
    """The chart, and a table of the ladder's first stage."""
    folder = PROFILES / "h100/ladder" / name
    if not folder.exists():
        return f"No result is stored for this ladder. `make profiles ARGS=ladder/{name}` measures one.\n"
    rows = list(csv.DictReader((folder / "ladder.csv").read_text(encoding="utf-8").splitlines()))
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


def results(folder: Path) -> dict[str, LabelledResult]:
    return {name: load([folder / name])[0] for name in (*WORKLOADS, "pytorch") if (folder / name).exists()}


def refreshed(page: Path) -> str:
    """The page, with what lies between `<!-- figures: NAME -->` and `<!-- end -->` made from `profiles/`."""
    measured = [found for folder in sorted(PROFILES.iterdir()) if folder.name != "runs" and (found := results(folder))]
    figures: dict[str, Callable[[], str]] = {
        "headline": lambda: headline(results(PROFILES / "h100")),
        "cards": lambda: "\n".join(map(details, measured)),
        "commands": lambda: table(["Folder", "`python run.py …`"], ([f"`{n}`", f"`{c}`"] for n, c in RUNS.items())),
        **{name: functools.partial(ladder, name) for name in LADDERS},
    }
    return SLOT.sub(lambda slot: f"{slot[1]}\n{figures[slot[2]]()}\n{slot[3]}", page.read_text(encoding="utf-8"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--figures", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"{min(unknown)} is not a run. Choose from {', '.join(RUNS)}.")
    failed = [] if options.figures else [name for name in options.runs or RUNS if not measure(name, card_folder())]
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
    if failed:
        print(f"These runs failed, and their results were left as they were: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
