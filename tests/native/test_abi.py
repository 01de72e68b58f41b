"""The ctypes structs against the C++ that they mirror, as nvcc lays it out. Nothing here needs a GPU."""

import ctypes
import re

import pytest

from gpt2block.core.impl import CudaUnit
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import LAUNCHES
from gpt2block.impls import _cached_attention, _cuda_fp8, _cuda_operators, _paged_attention
from gpt2block.impls._portable_cuda import CSRC
from gpt2block.impls.fused import abi as fused_abi
from gpt2block.native import abi, nvcc, tools
from gpt2block.native.library import CFunction, defines

PUBLIC_HEADERS = sorted(nvcc.INCLUDE.glob("*.h"))
FUSED_HEADERS = [CSRC / "fused/block.h", CSRC / "fused/decode/args.h"]


def structs_of(module):
    classes = (kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__)
    return [kind for kind in classes if issubclass(kind, ctypes.Structure) and kind not in (abi.Args, abi.NestingArgs)]


def declared_in(headers):
    return {name for header in headers for name in re.findall(r"^struct (\w+)", header.read_text(), re.MULTILINE)}


def fields_of(struct):
    return {name: kind for base in reversed(struct.__mro__) for name, kind in vars(base).get("_fields_", ())}


def layout_of(struct):
    """C++ expressions, each with the value that ctypes has for it."""
    name = struct.__name__
    yield f"sizeof({name})", ctypes.sizeof(struct)
    for field, kind in fields_of(struct).items():
        yield f"offsetof({name}, {field})", getattr(struct, field).offset
        yield f"sizeof({name}::{field})", ctypes.sizeof(kind)
        yield f"std::is_floating_point_v<decltype({name}::{field})>", int(kind is ctypes.c_float)
        yield f"std::is_pointer_v<decltype({name}::{field})>", int(kind is ctypes.c_void_p)
        yield f"std::is_unsigned_v<decltype({name}::{field})>", int(kind is ctypes.c_uint64)


def assert_same_layout(folder, headers, structs, prelude="", macros=(), constants=()):
    expected = dict([*(entry for struct in structs for entry in layout_of(struct)), *constants])
    lines = [
        *(f'#include "{header}"' for header in headers),
        "#include <cstddef>",
        "#include <type_traits>",
        prelude,
        # A structured binding must name every field, even one that would fit in the padding of its twin.
        *(f"void bind({s.__name__} all) {{ auto [{', '.join(fields_of(s))}] = all; }}" for s in structs),
        f"static const size_t values[] = {{{', '.join(expected)}}};",
        'extern "C" int value(int i) { return values[i]; }',
    ]
    source = folder / "layout.cu"
    source.write_text("\n".join(lines))
    library = ctypes.CDLL(str(nvcc.build([CudaUnit(source, 90, (*defines(find_precision("bf16")), *macros))])))
    assert {expression: library.value(i) for i, expression in enumerate(expected)} == expected


def test_every_struct_of_the_headers_has_a_ctypes_twin():
    assert {struct.__name__ for struct in structs_of(abi)} == declared_in(PUBLIC_HEADERS)
    assert {struct.__name__ for struct in structs_of(fused_abi)} == {*declared_in(FUSED_HEADERS), "TileRecord"}


def test_the_public_structs_have_the_headers_layout(tmp_path):
    assert_same_layout(tmp_path, PUBLIC_HEADERS, structs_of(abi))


def test_the_structs_of_cached_attention_have_the_headers_layout(tmp_path):
    header, structs = CSRC / "common/attention/args.h", structs_of(_cached_attention)
    assert {struct.__name__ for struct in structs} == declared_in([header])
    assert_same_layout(tmp_path, [header], structs)
    args = _cached_attention.CachedAttentionArgs()
    assert ctypes.addressof(args.call) == ctypes.addressof(args)


def test_the_struct_of_paged_attention_has_the_headers_layout(tmp_path):
    assert_same_layout(tmp_path, [CSRC / "paged/args.h"], structs_of(_paged_attention))


def test_the_fp8_structs_have_the_headers_layout(tmp_path):
    header, structs = CSRC / "fp8/args.h", structs_of(_cuda_fp8)
    assert {struct.__name__ for struct in structs} == declared_in([header])
    assert_same_layout(tmp_path, [header], structs)


def test_the_operators_structs_have_the_headers_layout(tmp_path):
    header, structs = CSRC / "operators/args.h", structs_of(_cuda_operators)
    assert {struct.__name__ for struct in structs} == {*declared_in([header]), "TokenPositions"}
    assert_same_layout(tmp_path, [header], structs, prelude="using gpt2::TokenPositions;")


def test_the_fused_structs_have_the_headers_layout(tmp_path):
    assert_same_layout(
        tmp_path,
        [*FUSED_HEADERS, CSRC / "fused/trace.cuh"],
        structs_of(fused_abi),
        prelude="using gpt2::fused::TileRecord;",
        macros=["GPT2_TRACE=1"],
        constants=[(f"LaunchMode::k{launch.title()}", index) for index, launch in enumerate(LAUNCHES)],
    )


@pytest.mark.parametrize(
    ("macro", "message"),
    [
        ("GPT2_DTYPE=GPT2_FP4", "GPT2_DTYPE is not a storage type"),
        ("GPT2_DTYPE=GPT2_TF32", "GPT2_DTYPE is not a storage type"),
        ("GPT2_MATMUL=GPT2_FP4", "GPT2_MATMUL is not an operand type"),
    ],
)
def test_an_unknown_type_macro_is_an_error(tmp_path, macro, message):
    source = tmp_path / "mine.cu"
    source.write_text("#include <gpt2block.h>\n")
    with pytest.raises(tools.ToolError, match=message):
        nvcc.compile_all([CudaUnit(source, 80, (macro,))])


def test_a_source_without_the_stages_function_is_named(tmp_path):
    source = tmp_path / "mine.cu"
    source.write_text("int qkv(const void*) { return 0; }\n")
    with pytest.raises(tools.ToolError, match=r'mine\.cu does not define extern "C" int qkv'):
        CFunction([CudaUnit(source, 80)], "qkv")
