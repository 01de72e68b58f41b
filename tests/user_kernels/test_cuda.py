import ctypes
import json

import pytest

from gpt2block.cli.main import main
from gpt2block.core.impl import CudaUnit
from gpt2block.native import nvcc
from gpt2block.native.abi import WholeBlockArgs
from gpt2block.user_kernels.cuda import tunables
from gpt2block.user_kernels.starters import starter
from gpt2block.worker.benchmark import run_job

BUILD = ["task=build", "gpu=h100", "out=built"]
QKV = starter("qkv", "cuda")


def test_build_shows_a_kernel_from_an_awkward_file_with_its_flags(tmp_path, capsys):
    (folder := tmp_path / "café (1), x").mkdir()
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers/layout.h").write_text(
        "".join(
            f"static_assert(offsetof(WholeBlockArgs, {name}) == {getattr(WholeBlockArgs, name).offset});\n"
            for name, _ in WholeBlockArgs._fields_
        )
        + f"static_assert(sizeof(WholeBlockArgs) == {ctypes.sizeof(WholeBlockArgs)} && CHOSEN == 7);\n"
    )
    text = starter("block", "cuda").replace("// nvcc:", "// nvcc: -I '../my headers' -DCHOSEN=7")
    (folder / "a=b.cu").write_text(text + "#include <layout.h>\n", encoding="utf-8-sig", newline="\r\n")
    assert main([f"block={folder}/a=b.cu", "params.block.tile=32", *BUILD]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "whole block" in line and "linear" in line)
    assert "café (1), x/a=b.cu" in row and "8.0 KB" in row
    listing = (tmp_path / "built/block.sass").read_text()
    assert "// attention_kernel" in listing and "FFMA" in listing


@pytest.mark.parametrize(
    ("text", "more", "advice"),
    [
        ('#include "gpt2block.h"\n\nint broken = nowhere;\n', [], "\nmine.cu(3): error"),
        ("int qkv() { return 0; }\n", [], 'does not define extern "C" int qkv'),
        ("#define TILE 16\n", ["params.qkv.tile=8"], "`#ifndef TILE`"),
        ("// nvcc: -I'open\n", [], "cannot be read"),
    ],
)
def test_what_cannot_be_built_is_explained(text, more, advice, tmp_path, capsys):
    (tmp_path / "mine.cu").write_text(text)
    assert main(["qkv=mine.cu", *more, *BUILD]) == 2
    assert advice in capsys.readouterr().err


def test_build_shows_a_triton_kernel_and_the_line_of_its_compile_error(tmp_path, capsys):
    (tmp_path / "good.py").write_text(text := starter("layernorm", "triton"))
    (tmp_path / "bad.py").write_text(text.replace("tl.arange(0, BLOCK)", "tl.arange(0, 3)"))
    assert [main([f"layernorm={name}.py", *BUILD]) for name in ("good", "bad")] == [0, 2]
    line = next(number for number, code in enumerate(text.splitlines(), 1) if "tl.arange" in code)
    assert f"bad.py:{line}: " in capsys.readouterr().err
    assert "SHFL" in (tmp_path / "built/layernorm.sass").read_text()


@pytest.mark.parametrize(
    ("line", "variable"),
    [("-Iinc", ""), ("--include-path=no,$HERE/inc", ""), ("-isystem inc", ""), ("", "-Iinc")],
)
def test_headers_on_an_include_path_are_in_the_cache_key(line, variable, tmp_path, monkeypatch):
    monkeypatch.setenv("HERE", str(tmp_path))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", variable)
    (tmp_path / "inc").mkdir()
    (tmp_path / "inc/outer.h").write_text('#include "inner.h"\n')
    (source := tmp_path / "mine.cu").write_text(f"#include <outer.h>\n// nvcc: {line}\n", encoding="utf-8-sig")
    keys = set()
    for value in (1, 2):
        (tmp_path / "inc/inner.h").write_text(f"#define VALUE {value}\n")
        keys.add(nvcc.object_path(CudaUnit(source, 90)))
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "--use_fast_math")
    assert len({*keys, nvcc.object_path(CudaUnit(source, 90))}) == 3


def test_libraries_reach_the_linker():
    linked = nvcc.linker_flags(["-lcublas", "-lineinfo", "-L/opt/lib", "-DX"])
    assert list(linked) == ["-lcublas", "-L/opt/lib", "-Xlinker=-rpath=/opt/lib"]


def test_tunables_are_the_macros_that_can_be_set(tmp_path):
    (tmp_path / "tile.h").write_text("#ifndef TILE_H\n#define TILE_H\n#if !defined(DEPTH)\n#endif\n#endif\n")
    (source := tmp_path / "mine.cu").write_text(QKV + '#include "tile.h"\n#define FIXED 1\n')
    assert tunables(source) == ["depth", "tile"]


def test_a_cpu_cannot_run_it(verdict_on):
    run = verdict_on("qkv", QKV, "mine.cu")
    assert run.verdict == "unsupported"
    assert "task=build" in run.reason


@pytest.mark.gpu
def test_faults_that_only_a_gpu_has(write_kernel, make_job):
    store = "  a.out[row * N + column] = Storage(total);"
    texts = {
        "overrun.cu": QKV.replace(store, f"{store} a.out[a.rows * N + column] = Storage(total);"),
        "illegal.cu": QKV.replace(store, "a.out[row * N + column + (1ll << 40)] = Storage(total);"),
        "hangs.cu": QKV.replace(store, f"while (clock64() > 0) __nanosleep(1000); {store}"),
        "default_stream.cu": QKV.replace("0, a.call.stream>>>", "0, 0>>>"),
        "right.cu": QKV,
    }
    variants = [write_kernel("qkv", text, name) for name, text in texts.items()]
    overrun, illegal, hangs, default, right = run_job(make_job(*variants, gpu=True, timed=True, timeout=20)).runs
    assert [run.verdict for run in (overrun, illegal, hangs, right)] == ["fail", "error", "error", "pass"]
    assert "past the end" in overrun.reason and "illegal" in illegal.reason and "timeout=" in hangs.reason
    assert default.verdict == "fail" or default.timing == "stream"
    assert right.timing == "graph"


@pytest.mark.gpu
def test_the_sanitizer_finds_a_read_that_changes_no_result(tmp_path):
    (tmp_path / "right.cu").write_text(QKV)
    (tmp_path / "reads.cu").write_text(QKV.replace("row < a.rows && first + across < K", "first + across < K"))
    command = ["impl=eager", "qkv=reads.cu", "vs=[{qkv:right.cu}]", "width=128", "seq=33", "task=verify"]
    assert main([*command, "sanitize=true", "out=run"]) == 1
    reads, right = json.loads((tmp_path / "run/result.json").read_text())["runs"]
    assert "Invalid __global__ read" in reads["reason"] and "reads.cu:" in reads["reason"]
    assert (right["verdict"], right["sanitized"]) == ("pass", True)
