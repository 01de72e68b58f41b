"""What the compilers need to know of a GPU architecture. A card's peak rates are in `configs/gpu/`."""

from typing import NamedTuple

from gpt2block.core.errors import UsageError


class Release(NamedTuple):
    """Of CUDA."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST_CUDA = Release(12, 6)


class Arch(NamedTuple):
    sms: int  # of its usual card, for picking tiles without one
    shared_kb: int  # the most that one CTA can have
    suffix: str = ""  # of the nvcc target that has the architecture's own instructions
    cuda: Release = OLDEST_CUDA  # the first that compiles for it


ARCHS = {  # by compute capability, as in sm_90
    75: Arch(sms=40, shared_kb=64),
    80: Arch(sms=108, shared_kb=163),
    86: Arch(sms=82, shared_kb=99),
    87: Arch(sms=16, shared_kb=163),
    89: Arch(sms=128, shared_kb=99),
    90: Arch(sms=132, shared_kb=227, suffix="a"),
    100: Arch(sms=148, shared_kb=227, suffix="a", cuda=Release(12, 8)),
    103: Arch(sms=148, shared_kb=227, suffix="a", cuda=Release(12, 9)),
    110: Arch(sms=20, shared_kb=227, cuda=Release(13, 0)),
    120: Arch(sms=170, shared_kb=99, cuda=Release(12, 8)),
    121: Arch(sms=48, shared_kb=99, cuda=Release(12, 9)),
}


def find_arch(arch: int | None) -> Arch:
    if arch is None or arch not in ARCHS:
        raise UsageError(f"The limits of sm_{arch} are not known. Add a line for it to gpt2block/core/arch.py.")
    return ARCHS[arch]


def nvcc_target(arch: int) -> str:
    """What follows `sm_`. A card that is not listed still runs the portable kernels."""
    return f"{arch}{ARCHS[arch].suffix}" if arch in ARCHS else str(arch)
