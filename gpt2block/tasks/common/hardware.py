"""Matches `gpu=` with the cards that are there, and a card with its ceilings."""

import logging
import re

from gpt2block.core.errors import UsageError
from gpt2block.core.precision import Precision
from gpt2block.results.job import Device, Peak
from gpt2block.tasks.common.config import Gpu, Peaks, group_options
from gpt2block.worker import devices

log = logging.getLogger(__name__)


def choose_device(gpu: Gpu, program: str) -> Device | None:
    """None stands for the CPU. A named card is also served by another of the same architecture."""
    if gpu.name == "cpu":
        return None
    found = devices.visible()
    if gpu.name == "auto":
        return found[0] if found else None
    alike = [card for card in found if card.arch == gpu.arch]
    if exact := [card for card in alike if matching(card, gpu.peaks)]:
        return exact[0]
    if alike:
        card = alike[0]
        log.warning("There is no %s here, so this runs on the %s, which is sm_%d too.", gpu.name, card.name, card.arch)
        return card
    here = ", ".join(f"{card.name} (sm_{card.arch})" for card in found) or "no NVIDIA GPU"
    commands = {
        **({"gpu=auto": "run on the card that is here"} if found else {}),
        "gpu=cpu impl=eager": "verify and time on the CPU",
        f"task=build gpu={gpu.name}": "compile that card's kernels",
    }
    offers = "".join(f"\n  {program} {arguments:26}# {effect}" for arguments, effect in commands.items())
    raise UsageError(
        f"gpu={gpu.name} needs an sm_{gpu.arch} card, and this machine has {here}. These work here:{offers}"
    )


def peak_of(card: Device, precision: Precision) -> Peak | None:
    known = [peaks for gpu in group_options("gpu", Gpu).values() if gpu.arch == card.arch for peaks in gpu.peaks]
    if not (best := max(matching(card, known), key=lambda peaks: len(words(peaks.card)), default=None)):
        log.warning("The peak rates of the %s are not known, so there is no roofline.", card.name)
        return None
    return Peak(tflops=getattr(best, precision.operand.peak), gb_per_s=best.memory)


def matching(card: Device, entries: list[Peaks]) -> list[Peaks]:
    if "laptop" in words(card.name):  # a smaller chip under the desktop card's name
        return []
    return [peaks for peaks in entries if words(peaks.card) <= words(card.name)]


def words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
