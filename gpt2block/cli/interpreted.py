"""Tells a user without a GPU that Triton's interpreter is about to take long, or to be timed."""

import logging
from collections.abc import Iterable
from pathlib import Path

from gpt2block.job import Contender, Job
from gpt2block.own.files import KernelFile, imports_triton

log = logging.getLogger(__name__)

IN_TRITON = ("triton", "fused", "fused_triton")  # on a CPU
QUICK_TOKENS = 128


def warn(job: Job) -> None:
    if job.card or not (job.timed or job.case.batch * job.case.seq > QUICK_TOKENS):
        return
    warn_of(job.contenders)


def warn_of(contenders: Iterable[Contender]) -> None:
    kernels = {name for contender in contenders for name in (contender.impl, *contender.swaps.values())}
    if any(is_triton(name.path) if isinstance(name, KernelFile) else name in IN_TRITON for name in kernels):
        log.warning(
            "On a CPU, Triton's kernels run in its interpreter. That can take many minutes, and its times say nothing "
            "about a GPU. To check them quickly, use task=verify batch=1 seq=33."
        )


def is_triton(file: Path) -> bool:
    try:
        return file.suffix == ".py" and imports_triton(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # loading it will say so
        return False
