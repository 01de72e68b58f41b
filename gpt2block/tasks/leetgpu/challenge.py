"""The challenge's rules: its cases, those that we add, and how an entry is built. Never touches CUDA."""

import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpt2block.core.arch import nvcc_target
from gpt2block.core.errors import UsageError
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.native import nvcc, tools
from gpt2block.results.job import Device, Model
from gpt2block.user_kernels.files import imports_triton

log = logging.getLogger(__name__)

STARTERS = Path(__file__).with_name("starters")
MODEL = Model("random", GPT2Architecture())
WIDTH = MODEL.hparams.width
TOLERANCE = 1e-3  # both absolute and relative, on every element
TIMED_TOKENS, MOST_TOKENS = 1024, 4096
CHECKED_TOKENS = (1, 2, 4, 16, 30, 64, 100, 128, 256)
LAST_ERROR = Path(__file__).with_name("last_error.h")
TARGET = re.compile(r"(?:sm_?)?((\d{2,3})[af]?)")
FLAGS = ("-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC,-fno-gnu-unique", "-Xlinker=-Bsymbolic,--no-undefined")

Language = Literal["cuda", "triton", "torch"]


@dataclass(frozen=True)
class ChallengeCase:
    name: str
    tokens: int
    decides: bool = False  # it is one of the challenge's own cases; any other can only warn
    gates_timing: bool = False  # an entry that gets it wrong is given no time
    zero_input: bool = False
    biases: bool = False  # the challenge leaves those of the linear layers at zero
    reused: bool = False  # a call with other values in the same buffers comes first
    guarded: bool = False  # the inputs and the memory past the output must be left alone


CASES = (
    *(ChallengeCase("1 token" if count == 1 else f"{count} tokens", count, decides=True) for count in CHECKED_TOKENS),
    ChallengeCase("4 tokens of zeros", 4, decides=True, zero_input=True),
)
EXTRAS = (
    ChallengeCase("non-zero biases", 128, biases=True),
    ChallengeCase("new weights, same address", 128, gates_timing=True, reused=True),
    ChallengeCase("inputs and bounds", 77, guarded=True),
    ChallengeCase(f"{TIMED_TOKENS} tokens", TIMED_TOKENS, gates_timing=True),
    ChallengeCase(f"{MOST_TOKENS} tokens", MOST_TOKENS),
)
TIMED = ChallengeCase("timed calls", TIMED_TOKENS, gates_timing=True)


@dataclass(frozen=True)
class Entry:
    name: str
    language: Language
    file: Path  # what the worker loads: the Python source, or the library built from the CUDA source
    sha256: str  # of the source
    target: str | None = None  # nvcc's -arch


def language_of(key: str, file: Path, device: Device | None) -> Language:
    """`key` is the argument that named the file."""
    if file.suffix not in (".cu", ".py"):
        raise UsageError(f"{key}={file} is not an entry. Name a .cu file, or a .py file in Triton or PyTorch.")
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UsageError(f"{key}={file} cannot be read ({error.strerror}). task=new stage=solve writes one.") from error
    if file.suffix == ".cu" and not device:
        raise UsageError(f"{key}={file} needs an NVIDIA GPU, and this run is on the CPU, which takes only .py entries.")
    try:
        return "cuda" if file.suffix == ".cu" else "triton" if imports_triton(source) else "torch"
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{key}={file} is not valid Python: {error}.") from error


def target_of(arch: str | None, card: Device) -> str:
    """nvcc's -arch. Unless one is asked for, that is the card's own, with the instructions that only it has."""
    native = f"sm_{nvcc_target(card.arch)}"
    if arch is None:
        return native
    if not (found := TARGET.fullmatch(arch.lower())):
        raise UsageError(f"arch={arch} is not an nvcc target. Type it as in arch={native}.")
    if int(found[2]) > card.arch:
        raise UsageError(f"Code for arch={arch} cannot run on the {card.name}. Use arch={native} or an older one.")
    return f"sm_{found[1]}"


def enter(name: str, file: Path, language: Language, target: str | None) -> Entry:
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    if language != "cuda":
        return Entry(name, language, file=file.absolute(), sha256=sha256)
    assert target
    return Entry(name, language, file=build(file, target), sha256=sha256, target=target)


def build(source: Path, target: str) -> Path:
    """A library that is linked with the CUDA runtime and nothing else. A `main` in it is never called."""
    flags = (*FLAGS, f"-arch={target}")
    contents = [path.read_bytes() for path in (*nvcc.dependencies(source), LAST_ERROR)]
    key = nvcc.digest(contents + [text.encode() for text in (nvcc.version(tools.find("nvcc")), *flags)])
    library = nvcc.cache_folder() / f"entry-{key}.so"
    if not library.exists():
        log.info("Building %s for %s with nvcc", source.name, target)
    places = f"--pre-include={LAST_ERROR}", nvcc.wheel_libraries()
    try:
        nvcc.produce(library, [*flags, *places, str(source.absolute())])
    except tools.ToolError as error:
        hint = "\nAn entry gets the CUDA runtime and no other library." if "undefined reference" in str(error) else ""
        raise tools.ToolError(f"{source.name} does not build for {target}. {error}{hint}") from error
    return library.absolute()
