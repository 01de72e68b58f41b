"""From a file as it would be submitted to something that a worker can load. Never touches CUDA."""

import hashlib
import logging
import re
from pathlib import Path

from gpt2block.job import Card, Refusal
from gpt2block.leetgpu.hearing import Entry, Language
from gpt2block.native import nvcc
from gpt2block.own.files import imports_triton

log = logging.getLogger(__name__)

LAST_ERROR = Path(__file__).with_name("last_error.h")
TARGET = re.compile(r"(?:sm_?)?((\d{2,3})[af]?)")
FLAGS = ("-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC,-fno-gnu-unique", "-Xlinker=-Bsymbolic,--no-undefined")


def language_of(key: str, file: Path) -> Language:
    """`key` is the argument that named the file."""
    if file.suffix not in (".cu", ".py"):
        raise Refusal(f"{key}={file} is not an entry. Name a .cu file, or a .py file in Triton or PyTorch.")
    try:
        source = file.read_bytes()
    except OSError as error:
        raise Refusal(f"{key}={file} cannot be read ({error.strerror}). task=new stage=solve writes one.") from error
    if file.suffix == ".cu":
        return "cuda"
    try:
        return "triton" if imports_triton(source) else "torch"
    except (SyntaxError, ValueError) as error:
        raise Refusal(f"{key}={file} is not valid Python: {error}.") from error


def target_of(arch: str | None, card: Card) -> str:
    """nvcc's -arch. Unless one is asked for, that is the card's own, with the instructions that only it has."""
    own = f"sm_{nvcc.own_target(card.arch)}"
    if arch is None:
        return own
    if not (found := TARGET.fullmatch(arch.lower())):
        raise Refusal(f"arch={arch} is not an nvcc target. Type it as in arch={own}.")
    if int(found[2]) > card.arch:
        raise Refusal(f"Code for arch={arch} cannot run on the {card.name}. Use arch={own} or an older one.")
    return f"sm_{found[1]}"


def enter(name: str, file: Path, language: Language, target: str | None) -> Entry:
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    if language != "cuda":
        return Entry(name, language, file.absolute(), sha256)
    assert target
    return Entry(name, language, build(file, target), sha256, target)


def build(source: Path, target: str) -> Path:
    """A library that is linked with the CUDA runtime and nothing else. A `main` in it is never called."""
    compiler, flags = nvcc.find_nvcc(), (*FLAGS, f"-arch={target}")
    contents = [path.read_bytes() for path in (*nvcc.dependencies(source), LAST_ERROR)]
    key = nvcc.digest(contents + [text.encode() for text in (nvcc.version(compiler), *flags)])
    library = nvcc.cache_folder() / f"entry-{key}.so"
    if not library.exists():
        log.info("Building %s for %s with nvcc", source.name, target)
    places = f"--pre-include={LAST_ERROR}", f"-L{compiler.parent.parent / 'lib'}"
    try:
        nvcc.produce(library, [*flags, *places, str(source.absolute())])
    except nvcc.BuildError as error:
        hint = "\nAn entry gets the CUDA runtime and no other library." * ("undefined reference" in str(error))
        raise nvcc.BuildError(f"{source.name} does not build for {target}. {error}{hint}") from error
    return library.absolute()
