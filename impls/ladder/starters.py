"""A rung as one file that a user can edit and swap in."""

import re
from pathlib import Path

from gpt2block.contract import STAGES
from gpt2block.impls.ladder import rungs

HERE = Path(__file__).parent
LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"\n', re.MULTILINE)
PRAGMA_ONCE = re.compile(r"^#pragma once\n", re.MULTILINE)


def starter(rung: str, stage: str) -> str:
    """CUDA source in the `extern "C"` form. Apart from the compiler's own headers, it includes only <gpt2block.h>.

    `rung` is a name such as `naive` or `ladder.naive`. Raises a ValueError that says why, if there is no such file.
    """
    found = rungs.find(rung.removeprefix("ladder."), stage)
    if found.stages == STAGES:
        choices = ", ".join(f"ladder.{other.name}" for other in rungs.RUNGS if other.source and stage in other.stages)
        raise ValueError(f"ladder.{found.name} is a way to run the whole block, not one kernel. Start from {choices}.")
    if (found.impl, stage) == ("cuda", "mlp"):
        raise ValueError(f"ladder.{found.name}'s mlp is two sources. Start from its qkv, or from ladder.wgmma's mlp.")
    return inlined(HERE / found.source if found.source else HERE.parent / f"{found.impl}/{stage}.cu", set())


def inlined(source: Path, seen: set[Path]) -> str:
    """The file with each of our headers in the place of the first line that includes it."""

    def expand(line: re.Match[str]) -> str:
        header = (source.parent / line[1]).resolve()
        if header in seen:
            return ""
        seen.add(header)
        return f"\n{inlined(header, seen)}\n"

    text = LOCAL_INCLUDE.sub(expand, PRAGMA_ONCE.sub("", source.read_text(encoding="utf-8")))
    return re.sub(r"\n{3,}", "\n\n", text)
