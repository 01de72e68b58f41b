import ctypes

import pytest

from gpt2block.native import abi, nvcc
from gpt2block.native.library import Entry, defines

STRUCTS = [kind for kind in vars(abi).values() if isinstance(kind, type) and hasattr(kind, "_fields_")]


def layout_of(struct):
    """C expressions, each with the value that ctypes has for it."""
    name = struct.__name__
    yield f"sizeof({name})", ctypes.sizeof(struct)
    for field, kind in struct._fields_:
        yield f"offsetof({name}, {field})", getattr(struct, field).offset
        yield f"sizeof({name}::{field})", ctypes.sizeof(kind)
        yield f"std::is_floating_point_v<decltype({name}::{field})>", int(kind is ctypes.c_float)


def test_every_struct_of_the_header_has_a_ctypes_twin():
    header = (nvcc.INCLUDE / "gpt2block.h").read_text().splitlines()
    assert {line.split()[1] for line in header if line.startswith("struct ")} == {s.__name__ for s in STRUCTS}


def test_the_ctypes_structs_have_the_headers_layout(tmp_path):
    expected = dict(entry for struct in STRUCTS for entry in layout_of(struct))
    source = tmp_path / "layout.cu"
    source.write_text(
        "#include <gpt2block.h>\n#include <cstddef>\n#include <type_traits>\n"
        f"static const size_t values[] = {{{', '.join(expected)}}};\n"
        'extern "C" int value(int i) { return values[i]; }\n'
    )
    library = ctypes.CDLL(str(nvcc.build([nvcc.Unit(source, 80, defines("bf16", "bf16"))])))
    assert {expression: library.value(i) for i, expression in enumerate(expected)} == expected


def test_a_source_without_the_stages_function_is_named(tmp_path):
    source = tmp_path / "mine.cu"
    source.write_text("int qkv(const void*) { return 0; }\n")
    with pytest.raises(nvcc.BuildError, match=r'mine\.cu does not define extern "C" int qkv'):
        Entry([nvcc.Unit(source, 80)], "qkv")
