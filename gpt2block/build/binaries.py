"""Reads kernels' resources and instructions out of nvcc's object files and Triton's cubins."""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpt2block.build.report import Kernel
from gpt2block.native import nvcc

# Strongest first. Blackwell has one opcode per operand kind, such as UTCHMMA and UTCQMMA.
INSTRUCTIONS = {"tcgen05": r"UTC\w*MMA", "wgmma": r"[HQI]GMMA", "mma.sync": r"[HQI]MMA", "FFMA": r"FFMA"}
SIXTEEN_BIT = r"(?:__nv_bfloat16|__half)"


@functools.cache  # the path is a digest of what was compiled
def cuda_kernels(compiled: Path) -> tuple[Kernel, ...]:
    """The kernels of one object file from `nvcc.compile_all`."""
    log = nvcc.report(compiled)
    entries = re.findall(r"Compiling entry function '(\S+)'(.*?Used \d+ registers[^\n]*)", log, re.DOTALL)
    if not entries:
        return ()
    found = instructions(compiled)
    launches = demangle(re.findall(r"\S*gpt26launchI\S*", output_of("nm", compiled)))
    losses = [line for line in log.splitlines() if "Potential Performance Loss" in line]
    kernels = [
        Kernel(
            name=short_name(signature),
            identity=signature,
            registers=number(r"Used (\d+) registers", text),
            static_shared=number(r"(\d+) bytes smem", text),
            dynamic_shared=dynamic_shared(signature, launches),
            spilled=number(r"(\d+) bytes spill stores", text),
            instruction=found[symbol],
            serialised=any(f"'{symbol}'" in line for line in losses),
        )
        for (symbol, text), signature in zip(entries, demangle([symbol for symbol, _ in entries]), strict=True)
    ]
    return tuple(sorted(kernels, key=lambda kernel: kernel.name))


def triton_kernel(compiled: Any) -> Kernel:
    """From a Triton CompiledKernel. Triton keeps no ptxas log, but it uses the stack only to spill."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        usage = output_of(find_cuobjdump(), "-res-usage", cubin)
        instruction = instructions(cubin)[compiled.name]
    return Kernel(
        name=compiled.name,
        identity=hashlib.sha256(compiled.asm["cubin"]).hexdigest(),
        registers=number(r"REG:(\d+)", usage),
        static_shared=0,
        dynamic_shared=compiled.metadata.shared,
        spilled=number(r"STACK:(\d+)", usage),
        instruction=instruction,
    )


def instructions(binary: Path) -> dict[str, str]:
    """The strongest multiply-add of each kernel, by symbol."""
    return {
        symbol: next((name for name, opcode in INSTRUCTIONS.items() if re.search(rf"\s{opcode}\b", code)), "none")
        for symbol, code in disassemble(binary).items()
    }


def disassemble(binary: Path) -> dict[str, str]:
    """The machine code of each kernel, by symbol."""
    pieces = re.split(r"Function : (\S+)", output_of(find_cuobjdump(), "-sass", binary))
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def exports(compiled: Path, symbol: str) -> bool:
    return f" T {symbol}\n" in output_of("nm", compiled)


def dynamic_shared(signature: str, launches: Sequence[str]) -> int | None:
    """The `bytes` of this kernel's `gpt2::launch<kernel, bytes>`, which the demangler spells in one of two ways."""
    pattern = rf"launch<&(?:\({re.escape(signature)}\)|{re.escape(without_parameters(signature))}), (\d+)"
    return max(map(int, re.findall(pattern, "\n".join(launches))), default=None)


def without_parameters(signature: str) -> str:
    depth = 0
    for index in reversed(range(len(signature))):
        depth += {")": 1, "(": -1}.get(signature[index], 0)
        if depth == 0:
            return signature[:index] if signature.endswith(")") else signature
    return signature


def short_name(signature: str) -> str:
    """Without namespaces, parameters and the 16-bit type, which is the same throughout a build."""
    name = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", without_parameters(signature)).replace(" ", "")
    return re.sub(rf"{SIXTEEN_BIT},|,{SIXTEEN_BIT}(?=>)|<{SIXTEEN_BIT}>", "", name)


def demangle(symbols: Sequence[str]) -> list[str]:
    return output_of("c++filt", *symbols).splitlines() if symbols else []


def number(pattern: str, text: str) -> int:
    """Zero where the tool leaves the figure out."""
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def find_cuobjdump() -> Path:
    """Beside nvcc, else on PATH, else Triton's own. It disassembles by calling the nvdisasm next to it."""
    folders = [Path(found).parent] if (found := shutil.which("cuobjdump")) else []
    with suppress(nvcc.BuildError):  # Triton's kernels need no nvcc
        folders.insert(0, nvcc.find_nvcc().resolve().parent)
    triton = importlib.util.find_spec("triton")
    folders += [Path(root) / "backends/nvidia/bin" for root in (triton and triton.submodule_search_locations) or []]
    for folder in folders:
        if (folder / "cuobjdump").is_file() and (folder / "nvdisasm").is_file():
            return folder / "cuobjdump"
    raise nvcc.BuildError(
        "task=build reads machine code with cuobjdump and nvdisasm, and they are neither beside nvcc nor on PATH. "
        "Triton ships both: pip install triton."
    )


def output_of(tool: Path | str, *arguments: Path | str) -> str:
    environment = {**os.environ, "NVDISASM_PATH": str(tool.parent)} if isinstance(tool, Path) else None
    try:
        done = subprocess.run([tool, *arguments], capture_output=True, text=True, check=False, env=environment)
    except FileNotFoundError:
        raise nvcc.BuildError(f"task=build needs {tool}, and it is not on PATH. Install binutils.") from None
    if done.returncode:
        raise nvcc.BuildError(f"{Path(tool).name} failed:\n{done.stderr.strip()}")
    return done.stdout
