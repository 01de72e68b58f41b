"""Gives one kernel's sm_100a PTX to the `sentryward` verifier, with the launch that its own host code makes."""

import json
import re
import struct
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy

from gpt2block.core.precision import find_precision
from gpt2block.impls._portable_cuda import CSRC
from gpt2block.native import nvcc, tools
from gpt2block.native.library import defines

POINTER_TAG, MAP_TAG, MAP_WORDS = 0x7A5A, 0x7A5A5A5A, 32  # as in recorder.cuh
BYTES = {"bfloat16": 2, "float32": 4}
SECONDS = 900


@dataclass(frozen=True)
class Reference:
    """What the tensor Y must be, in real arithmetic."""

    expression: str
    inputs: dict[str, tuple[str, list[int]]]  # each one's type and shape
    shape: list[int]


@dataclass(frozen=True)
class Instance:
    source: str
    macros: str
    sizes: tuple[int, ...]  # the program's arguments
    reference: Reference | None = None
    counts: dict[str, int] = field(default_factory=dict)  # what the int32 tensors hold
    matmul: str = "bf16"

    def verify(self, folder, csrc=CSRC):
        """A branch on the data, which only the softmax has, goes the long way: through the rescaling."""
        import sentryward

        program, ptx = self.built(folder, csrc)
        printed = subprocess.run([program, *map(str, self.sizes)], capture_output=True, check=True).stdout
        text = ptx.read_text()
        launch = launch_of(json.loads(printed), self.counts)
        launch["entry"] = re.search(r"\.entry (\w+instance\w+)", text)[1]
        launch["branch_decisions"] = [
            {"line": text.count("\n", 0, branch.end()) + 1, "taken": not branch[1]}
            for branch in re.finditer(r"vote\.sync\.any.*\n(\s*not\.pred.*\n)?\s*@%p\d+ bra", text)
        ]
        (folder / "launch.json").write_text(json.dumps(launch))
        if self.reference:
            function = f"def reference({', '.join(self.reference.inputs)}): return ({self.reference.expression})"
            (folder / "reference.py").write_text(f"import torch\n{function}.to(torch.bfloat16)\n")
            (folder / "reference_binding.json").write_text(json.dumps(binding_of(self.reference)))
        reference = folder / "reference.py" if self.reference else None
        return sentryward.verify(ptx, input=folder / "launch.json", reference=reference, timeout_seconds=SECONDS)

    def built(self, folder, csrc):
        source, compiler = Path(__file__).with_name(self.source), tools.find_nvcc(100)
        macros = [f"-D{macro}" for macro in (*defines(find_precision("bf16", self.matmul)), *self.macros.split())]
        target = "-gencode=arch=compute_100a,code=compute_100a"
        flags = "-O3", "-std=c++17", target, f"-I{nvcc.INCLUDE}", f"-I{csrc}", nvcc.wheel_libraries(compiler)
        done = tools.run(compiler, *flags, *macros, "--keep", f"--keep-dir={folder}", source, "-o", folder / "program")
        assert done.status == 0, done.output
        return folder / "program", folder / source.with_suffix(".ptx").name


def launch_of(recorded, counts):
    words = [word for (word,) in struct.iter_unpack("I", bytes.fromhex(recorded["argument"]))]
    found = {"declarations": [], "arguments": [], "tma_descriptors": [], "shape_arrays": []}
    at = 0
    while at < len(words):
        place = {"parameter": 0, "offset": 4 * at}
        if words[at] == MAP_TAG:
            found["tma_descriptors"].append(place | tensor_map_of(words[at : at + MAP_WORDS]))
            at += MAP_WORDS
        elif at % 2 == 0 and words[at + 1] >> 8 == POINTER_TAG:
            name = chr(words[at + 1] & 0xFF)
            found["declarations"].append(place | {"type": "pointer", "space": "global", "object": name})
            if name in counts:
                found["shape_arrays"].append(place | {"shapes": [[counts[name]]]})
            at += 2
        else:
            found["arguments"].append(place | {"type": "u32", "value": words[at]})
            at += 1
    sizes = {"grid_dim": "ctas", "cluster_dim": "cluster", "block_dim": "threads"}
    launch = {key: [recorded[name], 1, 1] for key, name in sizes.items()} | {"dynamic_shared_bytes": recorded["shared"]}
    return {"schema": "spverify.kernel-input/v1", "launch": launch, **found}


def tensor_map_of(words):
    _, rank, offset, tagged = words[:4]
    return {
        "object": chr(tagged & 0xFF),
        "base_byte_offset": offset,
        "element_type": "bf16",
        "global_shape": words[4 : 4 + rank],
        "coordinate_strides_bytes": words[8 : 8 + rank],
        "box_shape": words[12 : 12 + rank],
        "element_strides": [1] * rank,
        "swizzle": "128B",
        "interleave": "none",
        "oob_fill": "zero",
    }


def binding_of(reference):
    def allocation(name):
        return f"6:global{len(name)}:{name}"

    def dense(dtype, shape, *sides):
        strides = numpy.empty(shape, f"u{BYTES[dtype]}").strides
        places = {
            key: value for side in sides for key, value in ((f"{side}_offset", 0), (f"{side}_strides_bytes", strides))
        }
        return {"element_bytes": BYTES[dtype], "shape": shape, **places}

    inputs = {
        "allocations": {allocation(name): name for name in reference.inputs},
        "parameters": {},
        "layouts": {allocation(name): dense(*tensor, "source", "target") for name, tensor in reference.inputs.items()},
    }
    output = {"kind": "dense_tensor", "left_allocation": allocation("Y"), "right_allocation": allocation("Y")}
    arguments = [{"name": n, "dtype": dtype, "allocation": allocation(n)} for n, (dtype, _) in reference.inputs.items()]
    return {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": inputs,
        "right_inputs": inputs,
        "output_value_semantics": "ideal_real",
        "outputs": output | dense("bfloat16", reference.shape, "left", "right"),
        "reference": {"arguments": arguments},
    }
