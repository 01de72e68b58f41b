"""What can be told of the CUDA entries without a card."""

import ctypes
import re
import subprocess

import pytest

from gpt2block.native import tools
from gpt2block.native.bundle import bundle
from gpt2block.native.sass import instructions
from gpt2block.tasks.leetgpu import challenge
from gpt2block.tasks.leetgpu.challenge import STARTERS

TARGETS = {
    "sm_75": set(),
    "sm_80": {"mma.sync"},
    "sm_90": {"mma.sync"},
    "sm_90a": {"mma.sync", "wgmma"},
    "sm_100a": {"mma.sync"},
}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_export_builds_cleanly_with_the_instructions_of_its_target(exported, tmp_path, target):
    command = [tools.find("nvcc"), f"-arch={target}", "-cubin", "-Xptxas=-v", exported[0], "-o", tmp_path / "out.cubin"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert not re.search("warning|Performance Loss", done.stderr)
    spilling = re.findall(r"Function properties for (\S+)\n.* [1-9]\d* bytes spill", done.stderr)
    assert [name for name in spilling if "pack_weights" not in name] == []  # which comes with a header, and never runs
    assert set(instructions(tmp_path / "out.cubin").values()) - {"none", "FFMA"} == TARGETS[target]


def test_an_entry_with_its_own_main_becomes_a_library(tmp_path):
    (file := tmp_path / "a (1).cu").write_text((STARTERS / "cuda.cu").read_text() + "int main() { return 1; }\n")
    library = ctypes.CDLL(str(challenge.build(file, "sm_75")))
    assert hasattr(library, "solve") and hasattr(library, "gpt2block_last_error")


def test_a_header_under_a_condition_is_refused(tmp_path):
    (tmp_path / "a.cuh").write_text("#pragma once\n")
    (file := tmp_path / "a.cu").write_text('#ifdef A\n#include "a.cuh"\n#endif\n')
    with pytest.raises(ValueError, match=r"a\.cuh under an #if"):
        bundle(file)
