import contextlib

import pytest
import torch

from gpt2block import from_hf
from gpt2block.core import nvtx
from gpt2block.core.family import STEPS
from gpt2block.core.spec import ForwardContext, Span
from gpt2block.impls import libs
from tests.impls.reference import hf_block, spec_of, weights_of


@pytest.fixture
def source():
    return hf_block(64, 1)


@pytest.fixture
def opened(monkeypatch):
    """The names of the NVTX ranges, as a tool that listens would get them."""
    names = []
    monkeypatch.setenv(nvtx.NVTX_LISTENER, "a tool")
    monkeypatch.setattr("nvtx.annotate", lambda name: names.append(name) or contextlib.nullcontext())
    return names


def test_every_stage_runs_in_its_range(source, opened):
    from_hf(source, "eager")(torch.randn(1, 4, 64))
    assert opened == ["layernorm", "qkv", "attention", "proj", "layernorm", "mlp"]


def test_ranges_pass_lengths_on(source, opened):
    from_hf(source, "eager")(torch.randn(1, 4, 64), length=torch.tensor([2], dtype=torch.int32))
    assert "attention" in opened


def test_a_fused_span_and_its_parts_are_named_after_their_stages(source, opened):
    part = Span(("ln_2", "mlp"), "f", list)
    span = nvtx.annotated(Span(STEPS, "f", tuple, parts=(part,), plain_call=abs), spec_of(source))
    assert (span.plain_call(-1), span.parts[0].run()) == (1, [])
    assert opened == ["layernorm+qkv+attention+proj+mlp", "layernorm+mlp"]


def test_libs_names_the_stages_inside_its_sublayers(source, opened):
    x = torch.randn(4, 64)
    for steps in (libs.ATTENTION_SUBLAYER, libs.MLP_SUBLAYER):
        libs.fuse(steps, weights_of(source), spec_of(source)).run(x, x, ForwardContext(1, 4))
    assert opened == ["layernorm", "qkv", "attention", "proj", "layernorm", "mlp", "mlp"]


def test_without_a_tool_nothing_is_wrapped(source, monkeypatch):
    monkeypatch.delenv(nvtx.NVTX_LISTENER, raising=False)
    span = Span(STEPS, "f", tuple)
    assert nvtx.annotated(span, spec_of(source)) is span
    assert nvtx.in_range(["qkv"], abs, spec_of(source)) is abs


def test_ranges_break_no_graph(source, opened):
    block, x = from_hf(source, "eager"), torch.randn(1, 4, 64)
    compiled = torch.compile(block, fullgraph=True, backend="eager")(x)
    assert opened == []
    torch.testing.assert_close(compiled, block(x))
