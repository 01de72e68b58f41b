"""`paged_attention` of `torch.ops.gpt2block`, and its benchmark."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import paged as benchmark
from gpt2block.core.errors import Unsupported
from gpt2block.impls import eager
from gpt2block.impls.triton import paged as triton_paged
from tests.impls.cases import Case, cases, each
from tests.impls.masked import counts
from tests.impls.reference import assert_right
from tests.paged.pools import SCALES, dense_cache, paged

(INTERPRETED,) = cases("cpu", "triton", "fp16")
EVERY = [INTERPRETED, Case("cuda", "bf16", "bf16", "cuda", hopper=True), *cases("cuda", "triton", "bf16")]


def operator(case):
    return getattr(torch.ops.gpt2block, f"{case.impl}_paged_attention")


def arguments(case, lengths, heads=4, kv_heads=2, head_dim=64, seq=1, in_fp8=False):
    """With the dense keys and values."""
    kv = dense_cache(case, kv_heads, head_dim, lengths, [0] * len(lengths), 16 * (max(lengths) // 16 + 1), in_fp8)
    pools, table = paged(kv, [range(length) for length in lengths], 16, in_fp8=in_fp8)
    q = 2 * case.normal(len(lengths), seq, heads, head_dim)
    return (q, *pools, table, counts(case, lengths)), [tensor.transpose(1, 2) for tensor in kv]


@pytest.mark.parametrize("in_fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(14, 2, 128), (9, 3, 64), (22, 2, 64)])
@each(EVERY)
def test_any_ratio_of_heads_and_number_of_splits(case, heads, kv_heads, head_dim, in_fp8):
    lengths = [5000, 0, 1, 700, *range(60, 100)] if case.on_gpu else [150, 0, 1]
    scales = {
        name: torch.tensor(scale, device=case.device)
        for name, scale in zip(("k_scale", "v_scale"), SCALES, strict=True)
    }
    for seq, splits in ((1, 0), (1, 1), (1, 50), (3, 0)) if case.on_gpu else ((1, 2), (3, 1)):
        args, kv = arguments(case, lengths, heads, kv_heads, head_dim, seq, in_fp8)
        got = operator(case)(*args, splits=splits, **scales if in_fp8 else {})

        def dense(*tensors, length=args[-1], **options):
            return eager.attention(*tensors, True, head_dim**-0.5, length=length, **options)

        assert_right(got, dense, (args[0], *kv), case.matmul)
        assert torch.equal(got, operator(case)(*args, splits=splits, **scales if in_fp8 else {}))


def test_triton_gives_a_long_row_nearly_all_the_splits_that_are_to_spare(monkeypatch):
    lengths, launched = [1] * 9 + [1300] + [1] * 10, []
    args, kv = arguments(INTERPRETED, lengths, heads=1, kv_heads=1, head_dim=16)
    real = triton_paged.launch
    monkeypatch.setattr(triton_paged, "launch", lambda *given, **named: (real(*given, **named), launched.append(given)))
    got = operator(INTERPRETED)(*args, splits=2)

    def dense(*tensors, **options):
        return eager.attention(*tensors, True, 0.25, length=args[-1], **options)

    assert_right(got, dense, (args[0], *kv), "fp16")
    partials = launched[-1][3]
    assert torch.equal(partials[9 + 20, 0, 0], kv[1][10, 0, 0].float())  # the next row's only value, behind 20 splits


@each(EVERY)
def test_it_passes_opcheck_and_cuts_a_length_to_the_table(case):
    args, _ = arguments(case, [20, 31])
    clean = args[0], *(pool.nan_to_num() for pool in args[1:3]), *args[3:]
    assert set(torch.library.opcheck(operator(case), clean).values()) == {"SUCCESS"}
    assert torch.equal(*(operator(case)(*clean[:-1], counts(case, [20, length])) for length in (32, 2**31 - 1)))


def test_wrong_arguments_say_what_was_expected():
    (q, k, v, table, length), _ = arguments(INTERPRETED, [5])
    with pytest.raises(ValueError, match="3 query heads must be a multiple of the 2"):
        operator(INTERPRETED)(q[:, :, :3], k, v, table, length)
    with pytest.raises(ValueError, match=r"length= takes a \(1,\) torch.int32"):
        operator(INTERPRETED)(q, k, v, table, length.long())
    with pytest.raises(Unsupported, match="needs Hopper or Blackwell"):
        torch.ops.gpt2block.cuda_paged_attention(q, k, v, table, length)


@pytest.mark.hopper
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    """Without PyTorch's allocator, each tensor ends where its allocation does."""
    tests = "tests/paged/test_cache.py", "-k", "fused and (leaves_the_table or (agree and llama))"
    command = [
        "compute-sanitizer",
        "--error-exitcode=9",
        "--kernel-name=kns=gpt2",
        sys.executable,
        "-m",
        "pytest",
        *tests,
    ]
    done = subprocess.run(
        command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "4 passed" in done.stdout, done.stdout[-3000:]


def test_the_benchmark_times_right_results_draws_them_and_gives_a_wrong_one_no_figure(monkeypatch, tmp_path):
    small, like = benchmark.Case(2, 1, 16, 3, 20), torch.empty(0, dtype=torch.float16)
    table = [replace(small, uneven=True, kv_dtype="fp8")]
    for name, value in {"IMPLS": ["triton"], "MOST_COPIES": 1, "TABLE": table}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(benchmark, "SWEEPS", {key: {1: small} for key in "ab"})
    assert sum(table[0].lengths) == 60 and len(list(benchmark.table_rows(like))) == 2
    assert len(benchmark.sweep_rows(like, tmp_path / "sweep.png")) == 3 and (tmp_path / "sweep.png").stat().st_size
    monkeypatch.setattr(benchmark, "attend", lambda impl, q, cache, splits: q)
    with pytest.raises(SystemExit, match="No figure"):
        benchmark.measure(small, like)
