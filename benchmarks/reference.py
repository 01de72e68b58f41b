"""Measures the reference runs on this machine's card into `profiles/<card>/`, and rewrites the docs' figures.

python -m benchmarks.reference              every run
python -m benchmarks.reference short xl     only these
python -m benchmarks.reference --figures    no run: only the figures, from the results that are there
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from benchmarks.figures import PAGES, refreshed
from benchmarks.runs import EXPORT, JUDGED, KEPT, PRINTED, PROFILES, ROOT, RUNS, TUTORIAL
from gpt2block.worker import devices


def card_folder() -> Path:
    """`NVIDIA H100 80GB HBM3` gives `h100`, `NVIDIA H100 PCIe` `h100-pcie`, and `GeForce RTX 4090` `rtx4090`."""
    if not (visible := devices.visible()):
        sys.exit("There is no GPU here to measure. --figures rewrites the docs from profiles/ without one.")
    name = visible[0].name.lower()
    model = re.search(r"(rtx )?[a-z]*\d+( ti| super| pcie| nvl)?", name)
    return PROFILES / re.sub(r"\W+", "-", (model[0] if model else name).replace("rtx ", "rtx"))


def execute(command: str, *more: str, cwd: Path | None = None, stdout: IO[str] | None = None) -> None:
    script, *arguments = shlex.split(command)
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))  # the benchmarks import each other
    subprocess.run(
        [sys.executable, script if script == "-m" else ROOT / script, *arguments, *more],
        env=os.environ | {"PYTHONPATH": path},
        cwd=cwd,
        stdout=stdout,
        check=True,
    )


def follow_tutorial(scratch: Path) -> None:
    """Up to the command of its fourth step."""
    execute("run.py task=new stage=attention lang=torch out=mine", cwd=scratch)
    (scratch / "mine/attention.py").rename(scratch / "mine/old.py")
    code = TUTORIAL.read_text(encoding="utf-8").partition("```python\n")[2].partition("```")[0]
    (scratch / "mine/attention.py").write_text(code.replace("scale=", "is_causal=causal, scale="), encoding="utf-8")


def produce(name: str, scratch: Path) -> None:
    """Leaves the run's files in `scratch / name`."""
    if name in JUDGED:
        execute(EXPORT, cwd=scratch)
    if name == "tutorial":
        follow_tutorial(scratch)
    if RUNS[name].startswith("run.py"):
        return execute(RUNS[name], f"out={Path(name).parts[0]}", cwd=scratch)  # task=ladder adds the ladder's name
    (scratch / name).mkdir()
    with (scratch / name / PRINTED).open("w", encoding="utf-8") as file:
        execute(RUNS[name], cwd=scratch / name, stdout=file)


def measure(name: str, folder: Path) -> bool:
    """A run that fails leaves the earlier result alone."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            produce(name, Path(scratch))
        except subprocess.CalledProcessError:
            return False
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in (Path(scratch, name, kept) for kept in KEPT):
            if file.exists():
                shutil.copy(file, folder / name)
    return True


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
