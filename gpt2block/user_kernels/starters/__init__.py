"""The kernels that `task=new` hands out.

Each family has a folder, with one file for each language, which is a working block. A `--- STAGE ...` comment starts a
section that goes into the files for those stages, `--- *` one that goes into all. A fusion or the block gets the
sections of its stages, and its own. `solve` makes the block an entry for LeetGPU.
"""

import re
from pathlib import Path

from gpt2block.core.family import BLOCK, STAGES

SOLVE = "solve"
SOURCES = {"triton": "triton.py", "cuda": "cuda.cu", "torch": "torch.py"}
MARKER = re.compile(r"^(?:#|//) --- (.*)\n", re.MULTILINE)


def paged_starter(lang: str, family: str = "gpt2") -> str:
    """The family's attention, and then one for a paged cache."""
    gap = "\n" if lang == "cuda" else "\n\n"
    return starter("attention", lang, family) + gap + starter("attention", lang, "paged")


def starter(stage: str, lang: str, family: str = "gpt2") -> str:
    _, *pieces = MARKER.split((Path(__file__).with_name(family) / SOURCES[lang]).read_text(encoding="utf-8"))
    sections = zip(pieces[::2], pieces[1::2], strict=True)
    own = {"*", stage, *stage.split("+")}
    wanted = {BLOCK: {"*", *STAGES, BLOCK}, SOLVE: {"*", *STAGES, BLOCK, SOLVE}}.get(stage, own)
    text = "".join(body for stages, body in sections if wanted & set(stages.split()))
    return text.rstrip() + "\n"
