"""How a choice of implementations becomes spans, shown with small made-up implementations."""

from dataclasses import replace

import pytest
import torch

from gpt2block.core import planner
from gpt2block.core.block import Block
from gpt2block.core.errors import Unsupported
from gpt2block.core.family import STAGES, STEPS
from gpt2block.core.impl import Impl, StageFunction
from gpt2block.core.precision import find_precision
from gpt2block.core.spec import ForwardContext, Span, chain, narrowest, ran_by
from gpt2block.impls import eager
from tests.impls.reference import hf_block, spec_of, weights_of

EAGER = eager.IMPL
ONLY_QKV = {"qkv": StageFunction(eager.qkv)}


def plan_of(impl, params=None, **swaps):
    source = hf_block(32, 2)
    spec = spec_of(source, params=params or {})
    owners = planner.assign({stage: swaps.get(stage, impl) for stage in STAGES}, spec)
    return planner.plan(owners, weights_of(source), spec)


def planned(impl, params=None, **swaps):
    return plan_of(impl, params, **swaps).spans


def outline(spans):
    return [(span.name, *span.steps) for span in spans]


def fusing(name, *offered):
    def fuse(steps, weights, spec):
        return Span(steps, name, None) if steps in offered else None

    return Impl(name=name, fuse=fuse, fallback=EAGER)


def test_stage_functions_give_a_span_per_step():
    assert outline(planned(EAGER)) == [("eager", step) for step in STEPS]


def test_the_widest_fusion_wins():
    assert outline(planned(fusing("wide", ("ln_1", "qkv"), STEPS))) == [("wide", *STEPS)]


def test_a_swap_cuts_only_the_fusions_that_it_touches():
    spans = planned(fusing("wide", ("ln_1", "qkv"), ("ln_2", "mlp"), STEPS), mlp=EAGER)
    assert outline(spans) == [("wide", "ln_1", "qkv"), *(("eager", step) for step in STEPS[2:])]
    assert ran_by(spans) == {**dict.fromkeys(STAGES, "eager"), "layernorm": "wide+eager", "qkv": "wide"}


def test_a_backend_runs_under_its_own_name():
    front = Impl(name="front", dispatch=lambda stage, spec: EAGER if stage != "qkv" else None, functions=ONLY_QKV)
    assert ran_by(planned(front)) == {**dict.fromkeys(STAGES, "eager"), "qkv": "front"}


def test_a_refusal_counts_only_for_the_stages_that_were_chosen():
    def check(stage, spec):
        if stage == "attention":
            raise Unsupported("no attention here")

    picky = Impl(name="picky", check=check, functions=ONLY_QKV, fallback=EAGER)
    assert ran_by(planned(picky, attention=EAGER))["qkv"] == "picky"
    with pytest.raises(Unsupported, match="no attention here"):
        planned(picky)


def test_a_stage_without_a_kernel_or_a_fallback_is_refused():
    with pytest.raises(Unsupported, match=r"mine has no kernel for layernorm.*layernorm=eager"):
        planned(Impl(name="mine", functions=ONLY_QKV))


def test_a_family_that_is_not_declared_is_refused():
    with pytest.raises(Unsupported, match=r"mine has no kernels for gpt2 blocks\. Use another for mlp"):
        planned(EAGER, mlp=replace(EAGER, name="mine", families=("another",)))


def test_a_precision_that_is_not_declared_is_refused():
    others = [find_precision("bf16"), find_precision("fp32", "fp16")]
    with pytest.raises(Unsupported, match=r"mine does not run in fp32\. Use another for mlp"):
        planned(EAGER, mlp=replace(EAGER, name="mine", precisions=others))


def test_a_fallback_is_held_to_its_own_declarations():
    with pytest.raises(Unsupported, match="narrow does not run in fp32"):
        planned(Impl(name="mine", fallback=replace(EAGER, name="narrow", precisions=())))


def test_a_cache_that_is_not_declared_is_refused_and_padding_is_not():
    block = Block({}, lambda: plan_of(EAGER, attention=replace(EAGER, name="mine", caches=("another",))))
    x = torch.ones(1, 3, 32)
    assert block(x, length=torch.tensor([2], dtype=torch.int32)).isfinite().all()
    with pytest.raises(Unsupported, match="attention of mine takes no dense cache"):
        block(x, kv=tuple(torch.zeros(2, 1, 2, 8, 16)), past=torch.zeros(1, dtype=torch.int32))


def test_parts_are_the_narrowest_pieces():
    parts = Span(STEPS[:2], "a", None), Span(STEPS[2:5], "b", None)
    last = Span(STEPS[5:], "c", None)
    assert narrowest([Span(STEPS[:5], "whole", None, parts=parts), last]) == (*parts, last)


def test_weights_are_packed_once_and_keywords_reach_the_kernel():
    packs, calls = [], []

    def pack_qkv(weight, bias, matmul, block_m=1):
        packs.append(block_m)
        return weight.T.contiguous()

    def qkv(x, weight, bias, packed=None, matmul=None, block_m=1):
        calls.append((matmul, block_m))
        return x @ packed.T + bias

    mine = Impl(name="mine", functions={"qkv": StageFunction(qkv, pack_qkv, tunables=["block_m"])})
    run = chain([span.run for span in planned(EAGER, {"qkv": {"block_m": 64}}, qkv=mine)])
    x = torch.linspace(-1, 1, 96).view(3, 32)
    want, _ = chain([span.run for span in planned(EAGER)])(x, x, ForwardContext(1, 3))
    for _ in range(2):
        torch.testing.assert_close(run(x, x, ForwardContext(1, 3))[0], want)
    assert (packs, calls) == ([64], [("fp32", 64)] * 2)


def test_an_unknown_tunable_lists_the_known_ones():
    mine = Impl(name="mine", functions={"qkv": StageFunction(eager.qkv, tunables=["block_m"])})
    with pytest.raises(ValueError, match=r"params\.qkv\.block_n is not a tunable.*It has block_m\."):
        planned(EAGER, {"qkv": {"block_n": 64}}, qkv=mine)
