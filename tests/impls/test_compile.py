"""`impl=compile`. A compilation takes seconds, so these keep to tiny shapes; `-k "not test_compile"` skips them."""

import pytest
import torch
from torch._dynamo.utils import counters

import gpt2block
from gpt2block.core.family import STAGES, STEPS
from gpt2block.impls import compile as compile_impl
from tests.impls.cases import cases, each
from tests.impls.reference import assert_block_right, hf_block, new_hf_block, normal


@pytest.fixture
def graph_runs(monkeypatch):
    """Swaps Inductor for a backend that runs Dynamo's graph as it is, and counts the runs of each graph."""
    runs, real_compile = [], torch.compile

    def backend(graph, _example_inputs):
        index = len(runs)
        runs.append(0)

        def run(*args):
            runs[index] += 1
            return graph(*args)

        return run

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real_compile(function, backend=backend, **options)
    )
    compile_impl.compiled.cache_clear()
    yield runs
    compile_impl.compiled.cache_clear()


def check(source, seq=5, causal=True, matmul="fp32", impl="compile", **swaps):
    x = normal(2, seq, source.attn.embed_dim, like=source.ln_1.weight)
    block = gpt2block.from_hf(source, impl, causal=causal, matmul=matmul, **swaps)
    assert_block_right(block(x), x, source, matmul, causal)
    return block


@each(cases("cpu", "compile", "fp32") + cases("cuda", "compile", "bf16"))
def test_inductor_runs_the_block_as_one_graph(case):
    graphs = counters["stats"]["unique_graphs"]
    check(case.source(128), matmul=case.matmul)
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_twelve_shapes_each_run_compiled(graph_runs):
    for seq in range(1, 13):
        check(hf_block(32, 2), seq)
    assert graph_runs == [1] * 12


def test_twelve_blocks_of_one_shape_compile_once(graph_runs):
    for seed in range(12):
        check(new_hf_block(32, 2, seed=seed))
    assert graph_runs == [12]


def test_the_mask_and_the_operand_type_are_honoured(graph_runs):
    check(hf_block(32, 2), causal=False)
    check(hf_block(32, 2), matmul="fp16")
    assert graph_runs == [1, 1]


def test_strides_do_not_recompile(graph_runs):
    source = hf_block(32, 2)
    block, x = gpt2block.from_hf(source, "compile"), normal(1, 5, 32, like=source.ln_1.weight)
    assert torch.equal(block(x), block(x.mT.contiguous().mT))
    assert graph_runs == [2]


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_compiles_alone(graph_runs, stage):
    block = check(hf_block(32, 2), impl="eager", **{stage: "compile"})
    assert block.stages[stage] == "compile"
    assert graph_runs == [2 if stage == "layernorm" else 1]


@pytest.mark.parametrize("stage", STAGES)
def test_what_a_swap_leaves_is_compiled_in_the_longest_runs(graph_runs, stage):
    block = check(hf_block(32, 2), **{stage: "eager"})
    spans = [span.steps for span in block.plan.spans if span.name == "compile"]
    assert len(spans) == sum(graph_runs) == (1 if stage == "mlp" else 2)
    assert sum(map(len, spans)) == len(STEPS) - (2 if stage == "layernorm" else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("other", ["libs", "triton", "cuda", "fused"])
def test_swaps_with_the_gpu_implementations(graph_runs, other):
    source = hf_block(768, 12, "bf16", "cuda")
    for stage in STAGES:
        check(source, matmul="bf16", **{stage: other})
        check(source, matmul="bf16", impl=other, **{stage: "compile"})
    assert graph_runs
