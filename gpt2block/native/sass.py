"""Reads kernels' resources and instructions out of nvcc's object files and Triton's cubins."""

import functools
import hashlib
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2block.native import nvcc
from gpt2block.native.tools import output_of

# Strongest first. Blackwell has one opcode per operand kind, such as UTCHMMA and UTCQMMA.
INSTRUCTIONS = {"tcgen05": r"UTC\w*MMA", "wgmma": r"[HQI]GMMA", "mma.sync": r"[HQI]MMA", "FFMA": r"FFMA"}
SIXTEEN_BIT = r"(?:__nv_bfloat16|__half)"
INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)
OPCODE = re.compile(r"(?:@\S+\s+)?(\w+)")  # after any predicate


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    identity: str  # tells apart kernels that share a short name
    registers: int
    static_shared: int  # bytes per CTA
    dynamic_shared: int | None  # None where only the running program knows
    spilled: int  # bytes per thread
    instruction: str  # the strongest multiply-add in the machine code
    serialised: bool = False  # ptxas made each wgmma wait for the one before

    @property
    def shared(self) -> int:
        return self.static_shared + (self.dynamic_shared or 0)


@dataclass(frozen=True)
class Listing:
    """A kernel's machine code, to read."""

    kernel: str
    opcodes: tuple[tuple[str, int], ...]  # with their counts, the commonest first
    text: str


@functools.cache  # the path is a digest of what was compiled
def cuda_kernels(compiled: Path) -> tuple[CompiledKernel, ...]:
    """The kernels of one object file from `nvcc.compile_all`."""
    log = nvcc.report(compiled)
    entries = dict(re.findall(r"Compiling entry function '(\S+)'(.*?Used \d+ registers[^\n]*)", log, re.DOTALL))
    if not entries:
        return ()
    found = instructions(compiled)
    signatures, names = demangle(entries), demangle(entries, "--no-params")
    launches = "\n".join(demangle(re.findall(r"\S*gpt26launchI\S*", output_of("nm", compiled))).values())
    losses = [line for line in log.splitlines() if "Potential Performance Loss" in line]
    kernels = [
        CompiledKernel(
            name=short_name(names[symbol]),
            identity=signatures[symbol],
            registers=number(r"Used (\d+) registers", text),
            static_shared=number(r"(\d+) bytes smem", text),
            dynamic_shared=dynamic_shared(signatures[symbol], names[symbol], launches),
            spilled=number(r"(\d+) bytes spill stores", text),
            instruction=found[symbol],
            serialised=any(f"'{symbol}'" in line for line in losses),
        )
        for symbol, text in entries.items()
    ]
    return tuple(sorted(kernels, key=lambda kernel: kernel.name))


def triton_kernel(compiled: Any) -> CompiledKernel:
    """Triton keeps no ptxas log, but it uses the stack only to spill."""
    with cubin_of(compiled) as cubin:
        usage = output_of("cuobjdump", "-res-usage", cubin)
        instruction = instructions(cubin)[compiled.name]
    return CompiledKernel(
        name=compiled.name,
        identity=hashlib.sha256(compiled.asm["cubin"]).hexdigest(),
        registers=number(r"REG:(\d+)", usage),
        static_shared=0,
        dynamic_shared=compiled.metadata.shared,
        spilled=number(r"STACK:(\d+)", usage),
        instruction=instruction,
    )


@contextmanager
def cubin_of(compiled: Any) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        yield Path(file.name)


def listings(binary: Path) -> Iterator[Listing]:
    by_symbol = disassemble(binary)
    for symbol, name in demangle(by_symbol, "--no-params").items():
        lines = [(address, text) for address, text in INSTRUCTION.findall(by_symbol[symbol]) if text != "NOP"]
        opcodes = Counter(match[1] for _, text in lines if (match := OPCODE.match(text)))
        text = "".join(f"{address}  {text}\n" for address, text in lines)
        yield Listing(short_name(name), tuple(opcodes.most_common()), text)


def instructions(binary: Path) -> dict[str, str]:
    """The strongest multiply-add of each kernel, by symbol."""
    return {
        symbol: next((name for name, opcode in INSTRUCTIONS.items() if re.search(rf"\s{opcode}\b", code)), "none")
        for symbol, code in disassemble(binary).items()
    }


def disassemble(binary: Path) -> dict[str, str]:
    """The machine code of each kernel, by symbol."""
    pieces = re.split(r"Function : (\S+)", output_of("cuobjdump", "-sass", binary))
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def exports(compiled: Path, symbol: str) -> bool:
    return f" T {symbol}\n" in output_of("nm", compiled)


def dynamic_shared(signature: str, name: str, launches: str) -> int | None:
    """The `bytes` of this kernel's `gpt2::launch<kernel, bytes>`, which the demangler spells in one of two ways."""
    pattern = rf"launch<&(?:\({re.escape(signature)}\)|{re.escape(name)}), (\d+)"
    return max(map(int, re.findall(pattern, launches)), default=None)


def short_name(name: str) -> str:
    """Without namespaces and the 16-bit type, which is the same throughout a build."""
    name = re.sub(r"\w+::|\(anonymous namespace\)::", "", name).replace(" ", "")
    return re.sub(rf"{SIXTEEN_BIT},|,{SIXTEEN_BIT}(?=>)|<{SIXTEEN_BIT}>", "", name)


def demangle(symbols: Collection[str], *options: str) -> dict[str, str]:
    return dict(zip(symbols, output_of("c++filt", *options, *symbols).splitlines(), strict=True))


def number(pattern: str, text: str) -> int:
    """Zero where the tool leaves the figure out."""
    found = re.search(pattern, text)
    return int(found[1]) if found else 0
