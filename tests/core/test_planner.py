"""How a choice of implementations becomes spans, shown with small made-up implementations."""

from types import SimpleNamespace

import pytest
import torch

from gpt2block import catalog
from gpt2block.block import read_spec, read_weights
from gpt2block.contract import STAGES, STEPS, Shape, Span, Unsupported
from gpt2block.impls import eager
from gpt2block.plan import narrowest, plan, ran_by
from gpt2block.steps import chain
from tests.impls.reference import hf_block


@pytest.fixture
def modules(monkeypatch):
    """The catalogue for one test. Add to it by name."""
    known = {"eager": eager}
    monkeypatch.setattr(catalog, "load", known.__getitem__)
    return known


def planned(impl, params=None, **swaps):
    source = hf_block(32, 2)
    spec = read_spec(source, True, None, "auto", params or {})
    return plan({stage: swaps.get(stage, impl) for stage in STAGES}, read_weights(source), spec)


def outline(spans):
    return [(span.name, *span.steps) for span in spans]


def fusing(name, *offered):
    def fuse(steps, weights, spec):
        return Span(steps, name, None) if steps in offered else None

    return SimpleNamespace(fuse=fuse, FALLBACK="eager")


def test_stage_functions_give_a_span_per_step(modules):
    assert outline(planned("eager")) == [("eager", step) for step in STEPS]


def test_the_widest_fusion_wins(modules):
    modules["wide"] = fusing("wide", ("ln_1", "qkv"), STEPS)
    assert outline(planned("wide")) == [("wide", *STEPS)]


def test_a_swap_cuts_only_the_fusions_that_it_touches(modules):
    modules["wide"] = fusing("wide", ("ln_1", "qkv"), ("ln_2", "mlp"), STEPS)
    spans = planned("wide", mlp="eager")
    assert outline(spans) == [("wide", "ln_1", "qkv"), *(("eager", step) for step in STEPS[2:])]
    assert ran_by(spans) == {**dict.fromkeys(STAGES, "eager"), "layernorm": "wide+eager", "qkv": "wide"}


def test_a_variant_runs_under_its_own_name(modules):
    modules["front"] = SimpleNamespace(variant=lambda stage, spec: "eager" if stage != "qkv" else None, qkv=eager.qkv)
    assert ran_by(planned("front")) == {**dict.fromkeys(STAGES, "eager"), "qkv": "front"}


def test_a_refusal_counts_only_for_the_stages_that_were_chosen(modules):
    def check(stage, spec):
        if stage == "attention":
            raise Unsupported("no attention here")

    modules["picky"] = SimpleNamespace(check=check, FALLBACK="eager", qkv=eager.qkv)
    assert ran_by(planned("picky", attention="eager"))["qkv"] == "picky"
    with pytest.raises(Unsupported, match="no attention here"):
        planned("picky")


def test_parts_are_the_narrowest_pieces():
    parts = Span(STEPS[:2], "a", None), Span(STEPS[2:5], "b", None)
    last = Span(STEPS[5:], "c", None)
    assert narrowest([Span(STEPS[:5], "whole", None, parts), last]) == (*parts, last)


def test_weights_are_packed_once_and_keywords_reach_the_kernel(modules):
    packs, calls = [], []

    def pack_qkv(weight, bias, block_m=1):
        packs.append(block_m)
        return weight.T.contiguous()

    def qkv(x, weight, bias, packed=None, matmul=None, block_m=1):
        calls.append((matmul, block_m))
        return x @ packed.T + bias

    modules["mine"] = SimpleNamespace(pack_qkv=pack_qkv, qkv=qkv)
    spans, x = planned("eager", {"qkv": {"block_m": 64}}, qkv="mine"), torch.linspace(-1, 1, 96).view(3, 32)
    want, _ = chain([span.run for span in planned("eager")])(x, x, Shape(1, 3))
    for _ in range(2):
        torch.testing.assert_close(chain([span.run for span in spans])(x, x, Shape(1, 3))[0], want)
    assert (packs, calls) == ([64], [("fp32", 64)] * 2)


def test_an_unknown_tunable_lists_the_known_ones(modules):
    modules["mine"] = SimpleNamespace(qkv=lambda x, weight, bias, matmul=None, block_m=1: x)
    with pytest.raises(ValueError, match=r"params\.qkv\.block_n is not a tunable.*It has block_m\."):
        planned("eager", {"qkv": {"block_n": 64}}, qkv="mine")
