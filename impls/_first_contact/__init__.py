"""Checks kernels that no real card has run, the first time that they meet one.

`probe.py` compares them with the mma.sync kernels in a process of its own, where a trap or a hang harms nothing else.
Its outcome is kept in the build cache, for that build, card and driver.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch
from filelock import FileLock

from gpt2block.core.spec import Spec
from gpt2block.impls._architectures import Kernels
from gpt2block.native import guard, nvcc, toolchain
from gpt2block.native.stages import arch_of

log = logging.getLogger(__name__)

BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__}.probe import main; main()"
PROBE_SECONDS = 600  # for its imports and references too. The probe limits each call of the kernels itself
TRYING, FAULT, PASSED = "trying: ", "fault: ", "passed"  # how the probe's lines start


@dataclass(frozen=True)
class Outcome:
    fault: str | None  # None if the kernels passed
    conclusive: bool = True  # False if the probe could not run, which is not remembered


_allowed: dict[tuple[object, ...], bool] = {}


def allows(kernels: Kernels, spec: Spec) -> bool:
    """Without such a card, as in task=build, nothing can run and so nothing is checked."""
    if not kernels.check_first or (card := card_for(spec)) is None:
        return True
    if (key := (kernels, spec.family, spec.head_dim, spec.group, spec.precision, card)) not in _allowed:
        file = outcome_file(kernels, spec, card)
        outcome = remembered(file) or check(kernels, spec, card, file)
        if outcome.fault:
            log.warning("%s", warning_of(outcome, spec, torch.cuda.get_device_name(card), file))
        _allowed[key] = not outcome.fault
    return _allowed[key]


def card_for(spec: Spec) -> int | None:
    if not torch.cuda.is_available():
        return None
    cards = torch.cuda.current_device(), *range(torch.cuda.device_count())
    return next((card for card in cards if arch_of(torch.device("cuda", card)) == spec.arch), None)


def outcome_file(kernels: Kernels, spec: Spec, card: int) -> Path:
    from gpt2block.impls._first_contact import probe  # which imports the implementations that import this

    builds = [nvcc.object_path(unit).name for unit in probe.units(kernels, spec)]
    machine = str(torch.cuda.get_device_properties(card).uuid), str(toolchain.driver_release())
    return nvcc.cache_folder() / f"first-contact-{nvcc.digest(part.encode() for part in (*builds, *machine))}.json"


def remembered(file: Path) -> Outcome | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=Outcome)
    except (OSError, msgspec.DecodeError):
        return None


def check(kernels: Kernels, spec: Spec, card: int, file: Path) -> Outcome:
    """Processes that start together wait for the first one's outcome."""
    from gpt2block.impls._first_contact import probe

    nvcc.compile_all(probe.units(kernels, spec))
    nvcc.on_build.get()(f"Checking the tcgen05 kernels in {spec.precision}, once for this card")
    try:
        with FileLock(file.with_suffix(".lock")):
            outcome = remembered(file) or run_probe(kernels, spec, card)
            if outcome.conclusive:
                file.write_bytes(msgspec.json.encode(outcome))
    except OSError as error:
        return Outcome(f"{file.parent} cannot be written ({error.strerror})", conclusive=False)
    return outcome


def run_probe(kernels: Kernels, spec: Spec, card: int) -> Outcome:
    request = pickle.dumps((kernels, replace(spec, params={}, open_range=None), card))
    command = [sys.executable, "-c", BOOT, *(entry or "." for entry in sys.path)]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with guard.killing() as group:
        try:
            done = subprocess.run(
                command, input=request, capture_output=True, timeout=PROBE_SECONDS, env=environment, process_group=group
            )
        except subprocess.TimeoutExpired:
            return Outcome(f"it gave no answer in {PROBE_SECONDS} s", conclusive=False)
    return outcome_of(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def outcome_of(status: int, output: str, errors: str) -> Outcome:
    lines = output.splitlines()
    tried, faults = (
        [line.removeprefix(start) for line in lines if line.startswith(start)] for start in (TRYING, FAULT)
    )
    if PASSED in lines:
        return Outcome(None)
    if faults:
        return Outcome(f"{tried[-1]} {faults[0]}")
    if tried and status == -signal.SIGALRM:
        return Outcome(f"{tried[-1]} hung")
    return Outcome(
        (errors.strip().splitlines() or [f"it ended with status {status}"])[-1].rstrip("."), conclusive=False
    )


def warning_of(outcome: Outcome, spec: Spec, card: str, file: Path) -> str:
    instead = "The slower mma.sync kernels (cuda_mma) run in their place."
    if spec.precision.is_fp8:
        instead = "In FP8, fused runs Triton's kernels (fused_triton) in their place, and cuda is refused."
    if not outcome.conclusive:
        return f"The tcgen05 kernels could not be checked on this {card}: {outcome.fault}. {instead}"
    return (
        f"THE TCGEN05 KERNELS FAILED THEIR CHECK on this {card}: {outcome.fault}. {instead} Please report it, with "
        f"the file that `make blackwell` writes. To check again, delete {file}."
    )
