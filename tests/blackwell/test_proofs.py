"""The real PTX of small instances, in a verifier of barriers, races, lifetimes and, with a reference, values."""

from dataclasses import replace

import pytest

from tests.blackwell.faults import FAULTS
from tests.blackwell.proofs import Instance, Reference

pytestmark = pytest.mark.slow
pytest.importorskip("sentryward")


def gemm(rows, depth, block_m=128, block_n=32, split_k=1, epilogue="bias", proved=False):
    """One cluster takes every tile of a matrix with 32 columns. W is packed, so its rows are permuted."""
    macros = f"BLOCK_M={block_m} BLOCK_N={block_n} SPLIT_K={split_k} EPILOGUE={epilogue}"
    inputs = {"X": ("bfloat16", [rows, depth]), "W": ("bfloat16", [32, depth]), "B": ("float32", [32])}
    product = "X.float() @ W.float().reshape(4, 4, 2, -1).permute(1, 0, 2, 3).reshape(32, -1).t() + B"
    reference = Reference(product, inputs, [rows, 32]) if proved else None
    return Instance("gemm_instance.cu", macros, (block_m // 128 * split_k, rows, depth, 32), reference)


def attention(seq, heads=1, causal=True, capacity=0, reference=None, **counts):
    """One CTA takes every tile."""
    macros = f"BOUNDED={int(capacity > 0)} LINEAR={int(reference is not None)}"
    return Instance("attention_instance.cu", macros, (1, seq, heads, int(causal), capacity), reference, counts)


HEAD = "bfloat16", [128, 64]
P_TIMES_V = Reference("Q.float() @ V.float()[:64] + 2 * (Q.float() @ V.float()[64:])", {"Q": HEAD, "V": HEAD}, HEAD[1])
INSTANCES = {
    "gemm": gemm(128, 128, proved=True),
    "pair": gemm(256, 64, block_m=256, proved=True),
    "attention from P on": attention(128, causal=False, reference=P_TIMES_V),
    "gemm that reuses its stages and accumulators": gemm(300, 320),
    "pair that reuses them, with nothing left for one CTA to load": gemm(520, 320, block_m=256, block_n=64),
    "pair that takes its own moments": gemm(136, 128, block_m=256, epilogue="inline_moments"),
    "split-K with a residual": gemm(8, 128, split_k=2, epilogue="residual"),
    "FP8 with half a K block": replace(gemm(8, 192), matmul="fp8"),
    "folded LayerNorm and GELU": gemm(40, 64, epilogue="folded"),
    "attention that reuses its buffers": attention(140),
    "attention behind a cache with padding": attention(10, capacity=140, P=128, S=5, L=140),
}


@pytest.mark.parametrize("name", INSTANCES)
def test_an_instance_passes(name, tmp_path):
    outcome = INSTANCES[name].verify(tmp_path)
    assert outcome["result"] == ("verified" if INSTANCES[name].reference else "race_free"), outcome["diagnostics"]


@pytest.mark.parametrize(
    ("fault", "instance", "said"),
    [
        ("reads early", gemm(8, 64), "not_wellsynced"),
        ("hands back early", gemm(264, 64), "potential_race"),
        ("frees a stage early", gemm(8, 832), "potential_race"),
        ("never frees", gemm(8, 64), "tmem_missing_dealloc"),
        ("adds to old data", INSTANCES["gemm"], "uninitialized_memory_read"),
        ("wrong stride", INSTANCES["gemm"], "equivalence_not_proven"),
        ("P is not waited for", attention(8), "invalid_lifecycle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_seeded_fault_is_refused(fault, instance, said, tmp_path):
    outcome = instance.verify(tmp_path, FAULTS[fault].seeded_in(tmp_path))
    assert said in (outcome["result"], *(found["code"] for found in outcome["diagnostics"])), outcome["diagnostics"]
