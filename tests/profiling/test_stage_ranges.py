"""The ranges that `hf` and `compile` open for a profiler, with a list in place of NVTX."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gpt2block.core.family import STEPS, stages_of
from gpt2block.impls._inductor_ranges import ranges_for
from gpt2block.models.from_hf import build_block
from gpt2block.results.job import Variant
from tests.impls.reference import hf_block, normal


class Ranges(TorchFunctionMode):
    """As a mode, it also notes the innermost range of each operator."""

    def __init__(self):
        super().__init__()
        self.open, self.opened, self.operators = [], [], []

    @contextlib.contextmanager
    def open_range(self, name):
        self.open.append(name)
        self.opened.append(name)
        try:
            yield
        finally:
            assert self.open.pop() == name

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.operators.append((func.__name__, self.open[-1] if self.open else None))
        return func(*args, **(kwargs or {}))


def blocks(impl, ranges):
    source = hf_block(128, 2)
    variant = Variant(impl, impl)
    plain, marked = (build_block(source, variant, "fp32", causal=True, open_range=r) for r in (None, ranges.open_range))
    return plain, marked, normal(2, 5, 128, like=source.ln_1.weight)


@pytest.mark.parametrize("masks", [{}, {"start": torch.tensor([0, 2], dtype=torch.int32)}], ids=["plain", "padded"])
def test_each_of_hugging_faces_operators_is_in_its_stage(masks):
    plain, marked, x = blocks("hf", ranges := Ranges())
    with ranges:
        out = marked(x, **masks)
    assert torch.equal(out, plain(x, **masks))
    assert not ranges.open
    assert [stage for name, stage in ranges.operators if name == "addmm"] == ["qkv", "proj", "mlp", "mlp"]
    assert [stage for name, stage in ranges.operators if name == "layer_norm"] == ["layernorm"] * 2
    assert {stage for name, stage in ranges.operators if "softmax" in name or "dot_product" in name} == {"attention"}
    additions = [stage for name, stage in ranges.operators if name == "add"]
    assert (additions.count("proj"), additions[-1]) == (1, "mlp")


def test_inductors_code_is_cut_at_its_library_calls():
    plain, marked, x = blocks("compile", ranges := Ranges())
    marked(x)
    ranges.opened.clear()
    assert torch.equal(marked(x), plain(x))
    assert not ranges.open
    inner = [name for name in ranges.opened if name.count("+") < 2]
    around_attention = ["qkv", "qkv+attention", "attention", "attention"]
    assert inner == ["layernorm", *around_attention, "proj", "proj+layernorm", *["mlp"] * 4]


@pytest.mark.parametrize("calls", ["", "gagg", "gagggg", "aggg", "gbggg"])
def test_nothing_is_attributed_if_the_calls_are_not_the_blocks(calls):
    assert ranges_for(stages_of(STEPS), calls) == []


def test_attention_as_two_batched_gemms():
    assert ranges_for(("attention", "proj"), "bbg")[:5] == [("attention",)] * 5
