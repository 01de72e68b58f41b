"""Our descriptors, and the steps from one MMA to the next, against those that Triton emits for sm_100."""

import ctypes
import functools
import re
from dataclasses import dataclass

import pytest
import triton
from packaging.version import Version
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, allocate_tensor_memory, tcgen05_mma

from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.impls._architectures import BLACKWELL
from gpt2block.native import nvcc
from gpt2block.native.library import defines

pytestmark = pytest.mark.skipif(Version(triton.__version__) < Version("3.8"), reason="needs Gluon's layouts for pairs")
DTYPES = {"bf16": gl.bfloat16, "fp16": gl.float16, "fp8": gl.float8e4nv}
OURS = f"""
#include "{BLACKWELL.folder}/descriptors.cuh"
using namespace gpt2::sm100;
extern "C" uint64_t instruction(int m, int n, bool mn) {{
  return instruction_descriptor<gpt2::LinearOperand>(m, n, mn ? Major::kMn : Major::kK);
}}
extern "C" uint64_t shared(int step, bool mn) {{
  return SmemDescriptor::kLayout + step * (mn ? kMnMajorStep : kKMajorStep) / 16;
}}
extern "C" uint64_t column(int step) {{ return step * kTmemStep; }}
"""


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    (source := tmp_path_factory.mktemp("descriptors") / "descriptors.cu").write_text(OURS)

    @functools.cache
    def library(dtype):
        opened = ctypes.CDLL(
            str(
                nvcc.build([CudaUnit(source, 100, defines(find_precision("bf16" if dtype == "fp8" else dtype, dtype)))])
            )
        )
        opened.instruction.restype = opened.shared.restype = opened.column.restype = ctypes.c_uint64
        return opened

    return library


@gluon.jit
def product(m: gl.constexpr, n: gl.constexpr, k: gl.constexpr, dtype: gl.constexpr, layouts: gl.constexpr):
    if layouts.is_pv:
        a = allocate_tensor_memory(dtype, [m, k], layouts.a)
    else:
        a = gl.allocate_shared_memory(dtype, [m, k], layouts.a)
    b = gl.allocate_shared_memory(dtype, [k, n], layouts.b)
    tcgen05_mma(a, b, allocate_tensor_memory(gl.float32, [m, n], layouts.d))


@dataclass(frozen=True)
class Layouts:
    a: object
    b: object
    d: object
    is_pv: bool


def tritons(m, n, dtype, is_pv=False):
    """For each MMA: the constant in A's descriptor or its column, that in B's, and the instruction descriptor."""
    pair, bits = m == 256, DTYPES[dtype].primitive_bitwidth
    k = 128 if is_pv else 1024 // bits
    layouts = Layouts(
        TensorMemoryLayout((128, k), 1) if is_pv else gl.NVMMASharedLayout(128, bits, cga_layout=[[1, 0]] * pair),
        gl.NVMMASharedLayout(128, bits, transposed=not is_pv, cga_layout=[[0, 1]] * pair),
        TensorMemoryLayout((128, n), 1, cga_layout=[[1, 0]] * pair, two_ctas=pair),
        is_pv,
    )
    constants = {"m": m, "n": n, "k": k, "dtype": DTYPES[dtype], "layouts": layouts}
    source = GluonASTSource(product, dict.fromkeys(constants, "constexpr"), constants)
    ptx = triton.compile(source, target=GPUTarget("cuda", 100, 32), options={"num_ctas": 1 + pair}).asm["ptx"]
    values = dict(re.findall(r"(?:or\.b64|add\.s64|mov\.b32)\s+(%\w+), (?:%\w+, )?(\d+);", ptx))
    operands = re.findall(r"tcgen05\.mma\S+ \[.*?\], (?:\[ %\w+ \+ (\d+) \]|(%\w+)), (%\w+), (%\w+),", ptx)
    return [(int(column or values[a]), int(values[b]), int(values[kind])) for column, a, b, kind in operands]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [32, 64, 128, 256])
@pytest.mark.parametrize("m", [128, 256])
def test_a_k_block_of_the_gemm_and_of_q_k(ours, m, n, dtype):
    shared, instruction = ours(dtype).shared, ours(dtype).instruction(m, n, False)
    assert [(shared(step, False), shared(step, False), instruction) for step in range(4)] == tritons(m, n, dtype)


@pytest.mark.parametrize("m", [128, 256])
def test_a_tile_of_192_columns_which_triton_lacks_lies_between_its_128_and_256(ours, m):
    (*_, narrow), (*_, wide) = (tritons(m, n, "bf16")[0] for n in (128, 256))
    assert ours("bf16").instruction(m, 192, False) == (narrow + wide) // 2


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_block_of_p_v(ours, dtype):
    library, instruction = ours(dtype), ours(dtype).instruction(128, 64, True)
    steps = [(library.column(step), library.shared(step, True), instruction) for step in range(8)]
    assert steps == tritons(128, 64, dtype, is_pv=True)
