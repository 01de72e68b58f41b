"""The machine code of a user's kernels, to read."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from gpt2block.build.binaries import demangle, disassemble, short_name
from gpt2block.build.report import Listing

INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)
OPCODE = re.compile(r"(?:@\S+\s+)?(\w+)")  # after any predicate


def of_binary(binary: Path, key: str) -> list[Listing]:
    by_symbol = disassemble(binary)
    listings = []
    for signature, code in zip(demangle(list(by_symbol)), by_symbol.values(), strict=True):
        lines = [(address, text) for address, text in INSTRUCTION.findall(code) if text != "NOP"]
        opcodes = Counter(match[1] for _, text in lines if (match := OPCODE.match(text)))
        text = "".join(f"{address}  {text}\n" for address, text in lines)
        listings.append(Listing(key, short_name(signature), tuple(opcodes.most_common()), text))
    return listings


def of_triton(compiled: Any, key: str) -> list[Listing]:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        return of_binary(cubin, key)
