"""Faults that are seeded into a copy of the kernels, to show that the checks can fail."""

import shutil
from typing import NamedTuple

from gpt2block.impls._portable_cuda import CSRC


class Fault(NamedTuple):
    file: str  # in csrc/sm100
    right: str
    wrong: str

    def seeded_in(self, folder):
        """Gives the copy of csrc."""
        csrc = shutil.copytree(CSRC, folder / "csrc")
        text = (file := csrc / "sm100" / self.file).read_text(encoding="utf-8")
        assert text.count(self.right) == 1, f"{self.file} has changed, so this fault needs another place"
        file.write_text(text.replace(self.right, self.wrong), encoding="utf-8")
        return csrc


FAULTS = {
    "reads early": Fault("gemm.cuh", "if (left == 0) control.core.acquire(", "if (false) control.core.acquire("),
    "hands back early": Fault(
        "gemm.cuh",
        "add_products(acc, control.core, origin + accumulator.stage * Tile::kColumns + left);\n"
        "        if (is_last) release(control.core, control.drained[accumulator.stage]);",
        "release(control.core, control.drained[accumulator.stage]);\n"
        "add_products(acc, control.core, origin + accumulator.stage * Tile::kColumns + left);",
    ),
    "frees a stage early": Fault(
        "gemm.cuh", "core.commit(control.pipeline.empty[state.stage]);", "control.pipeline.consumer_release(state);"
    ),
    "adds to old data": Fault("gemm.cuh", "k_block || k)", "true)"),
    "another warp's lanes": Fault("kernel.cuh", "warp % 4 * kWarpStride", "(warp + 1) % 4 * kWarpStride"),
    "never frees": Fault("kernel.cuh", "control.core.deallocate();", ""),
    "wrong stride": Fault("descriptors.cuh", "uint64_t(1024 >> 4) << 32", "uint64_t(0) << 32"),
    "P is not waited for": Fault("attention.cuh", "core.wait_for_stores();", ""),
    "V is K-major": Fault("attention.cuh", "kSliceDim, Major::kMn)", "kSliceDim, Major::kK)"),
    "P from the wrong buffer": Fault("attention.cuh", "p_buffer.probabilities()", "s_buffer.probabilities()"),
    "attention traps": Fault("attention.cuh", "    ptx::pdl_wait();\n", "__trap();\n"),
    "attention hangs": Fault("attention.cuh", "    ptx::pdl_wait();\n", "while (clock64()) __nanosleep(1000);\n"),
}
