"""Checks and measures the tcgen05 kernels on this machine's B200 or B300, and writes one archive to send back.

python -m benchmarks.blackwell.first_run [ARCHIVE.zip]
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.blackwell.estimate import SPEC
from gpt2block.core.precision import find_precision
from gpt2block.impls import _first_contact
from gpt2block.impls._architectures import BLACKWELL
from gpt2block.native.stages import arch_of

ROOT = Path(__file__).resolve().parents[2]
PRECISIONS = {"bf16": ("bf16", "bf16"), "fp16": ("fp16", "fp16"), "fp8": ("bf16", "fp8")}  # dtype and matmul
WORKLOADS = ("prefill", "short", "batch", "xl", "decode")
TESTS = "-m pytest -q -m gpu tests/impls tests/core/test_masking.py -k '(cuda- or fused-) and not fp32'"
KERNEL_RUNS = {
    **{
        f"verify_{impl}_{name}": f"task=verify impl={impl} dtype={dtype} matmul={matmul}"
        for impl in ("cuda", "fused")
        for name, (dtype, matmul) in PRECISIONS.items()
    },
    "verify_cache": "task=verify impl=fused seq=200 context=700 padding=0.2",
    **{name: f"impl=fused workload={name} vs=libs,cuda,cuda_mma,fused_triton" for name in WORKLOADS},
    "fp8": "impl=fused matmul=fp8 workload=batch",
}
OTHER_RUNS = {name: f"impl=cuda_mma workload={name} vs=libs,fused_triton" for name in WORKLOADS}
STEP_SECONDS = 3600


def first_contact(arch: int, card: int) -> dict[str, _first_contact.Outcome]:
    """Anew, whatever is remembered."""
    outcomes = {}
    for name, types in PRECISIONS.items():
        spec = replace(SPEC, precision=find_precision(*types), arch=arch)
        (file := _first_contact.outcome_file(BLACKWELL, spec, card)).unlink(missing_ok=True)
        outcomes[name] = _first_contact.check(BLACKWELL, spec, card, file)
    return outcomes


def steps(passed: bool, folder: Path) -> dict[str, list[str]]:
    """Python's arguments. Kernels that failed their first contact are not run again."""
    runs = KERNEL_RUNS if passed else OTHER_RUNS
    tests = {"tests": shlex.split(TESTS)} if passed else {}
    return tests | {
        name: ["run.py", "model=random", *run.split(), f"out={folder / name}"] for name, run in runs.items()
    }


def execute(arguments: list[str], log: Path) -> str | None:
    """What went wrong, if anything."""
    with log.open("wb") as file:
        try:
            done = subprocess.run(
                [sys.executable, *arguments], cwd=ROOT, stdout=file, stderr=file, timeout=STEP_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"no end after {STEP_SECONDS} s"
    return f"exit status {done.returncode}" if done.returncode else None


def faults(arch: int, card: int, folder: Path) -> Iterator[tuple[str, str | None]]:
    outcomes = first_contact(arch, card)
    yield from ((f"first contact in {name}", outcome.fault) for name, outcome in outcomes.items())
    for name, arguments in steps(not any(outcome.fault for outcome in outcomes.values()), folder).items():
        yield name, execute(arguments, folder / f"{name}.txt")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", nargs="?", type=Path, default=Path("blackwell.zip"))
    archive = parser.parse_args().archive.resolve()
    if archive.suffix != ".zip" or not archive.parent.is_dir():
        parser.error(f"{archive} must be a .zip file in a folder that exists.")
    arch = arch_of(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    if arch is None or arch not in BLACKWELL.archs:
        found = f"the first card is sm_{arch}" if arch else "there is no GPU"
        parser.error(f"This needs a B200 or a B300, and {found}. Choose one with CUDA_VISIBLE_DEVICES.")
    print(card := f"{torch.cuda.get_device_name(0)}, sm_{arch}, PyTorch {torch.__version__}", flush=True)
    lines, failed = [card], False
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name, fault in faults(arch, 0, Path(scratch)):
                lines.append(f"{name}: {fault or 'passed'}")
                failed |= fault is not None
                print(lines[-1], flush=True)
        finally:  # what has been found is kept, after Ctrl-C too
            Path(scratch, "summary.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
            shutil.make_archive(str(archive.with_suffix("")), "zip", scratch)
            print(f"Wrote {archive}. It holds each step's output and result.json, which name folders of this machine.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
