import contextlib

import pytest
import torch

from gpt2block import from_hf, ranges
from gpt2block.block import read_spec, read_weights
from gpt2block.contract import STEPS, Shape, Span
from gpt2block.impls import libs
from gpt2block.job import Architecture, Model
from gpt2block.models.blocks import random_block


@pytest.fixture
def source():
    return random_block(Model("random", Architecture(64, 1)), torch.Generator().manual_seed(0), output_gain=1)


@pytest.fixture
def opened(monkeypatch):
    """The names of the NVTX ranges, as a tool that listens would get them."""
    import nvtx

    names = []
    monkeypatch.setenv(ranges.NVTX_LISTENER, "a tool")
    monkeypatch.setattr(nvtx, "annotate", lambda name: names.append(name) or contextlib.nullcontext())
    return names


def test_every_stage_runs_in_its_range(source, opened):
    from_hf(source, "eager")(torch.randn(1, 4, 64))
    assert opened == ["layernorm", "qkv", "attention", "proj", "layernorm", "mlp"]


def test_ranges_pass_bounds_on(source, opened):
    from_hf(source, "eager")(torch.randn(1, 4, 64), length=torch.tensor([2], dtype=torch.int32))
    assert "attention" in opened


def test_a_fused_span_and_its_parts_are_named_after_their_stages(opened):
    (span,) = ranges.annotated((Span(STEPS, "f", tuple, (Span(("ln_2", "mlp"), "f", list),), abs),))
    assert (span.direct(-1), span.parts[0].run()) == (1, [])
    assert opened == ["layernorm+qkv+attention+proj+mlp", "layernorm+mlp"]


def test_libs_names_the_stages_inside_its_halves(source, opened):
    spec, x = read_spec(source, causal=True, matmul=None, launch="auto", params={}), torch.randn(4, 64)
    for steps in (libs.ATTENTION_HALF, libs.MLP_HALF):
        libs.fuse(steps, read_weights(source), spec).run(x, x, Shape(1, 4))
    assert opened == ["layernorm", "qkv", "attention", "proj", "layernorm", "mlp", "mlp"]


def test_without_a_tool_nothing_is_wrapped(monkeypatch):
    monkeypatch.delenv(ranges.NVTX_LISTENER, raising=False)
    spans = (Span(STEPS, "f", tuple),)
    assert ranges.annotated(spans) is spans
    assert ranges.within(["qkv"], abs) is abs


def test_ranges_break_no_graph(source, opened):
    block, x = from_hf(source, "eager"), torch.randn(1, 4, 64)
    compiled = torch.compile(block, fullgraph=True, backend="eager")(x)
    assert opened == []
    torch.testing.assert_close(compiled, block(x))
