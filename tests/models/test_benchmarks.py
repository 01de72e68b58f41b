"""The benchmarks of a patched model, at small sizes: what they print, and that a wrong result gets no figure."""

import csv
import io

import pytest
import torch
from transformers import CompileConfig, GPT2Config, GPT2LMHeadModel

from benchmarks import generate, masked
from gpt2block.core.block import Block
from gpt2block.models.patching import kernels
from gpt2block.timing.timers import Schedule


def printed(capsys):
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


@pytest.fixture
def language_model(monkeypatch):
    small = {"PROMPT": 16, "NEW_TOKENS": 4, "IMPL": "eager", "REPEATS": dict.fromkeys(generate.REPEATS, 1)}
    for name, value in small.items():
        monkeypatch.setattr(generate, name, value)
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 50, "n_positions": 32, "initializer_range": 0.5}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=49, eos_token_id=49)).eval()


def test_generate_times_each_call_of_each_contender(language_model, monkeypatch, capsys):
    graphs = []
    config = CompileConfig(fullgraph=True, dynamic=False, backend=lambda graph, _, **__: graphs.append(graph) or graph)
    config._compile_all_devices = True
    monkeypatch.setattr(generate, "COMPILE", config)
    torch.compiler.reset()
    generate.report(language_model, list(generate.REPEATS))
    rows = printed(capsys)
    assert [row["contender"] for row in rows] == ["patched"] * 3 + ["stock"] * 3 + ["compiled"] * 3
    assert [row["shortfall"] for row in rows] == ["0.000", "", "0.000"] * 3
    assert all(float(row["tokens_per_s"]) > 0 for row in rows)
    assert len(graphs) == 2  # one for each batch size


def test_generate_gives_a_fallback_no_figure(language_model, capsys):
    language_model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(UserWarning, match="Hugging Face's own loop"):
        generate.report(language_model, ["patched"])
    assert not printed(capsys)


def test_generate_gives_wrong_tokens_no_figure(language_model, monkeypatch, capsys):
    monkeypatch.setattr(Block, "forward", lambda block, x, **keywords: x)
    with pytest.raises(SystemExit, match="below the best"):
        generate.report(language_model, ["patched"])
    assert not printed(capsys)


@pytest.fixture
def small_cases(monkeypatch):
    padded = masked.Case(batch=2, seq=8, padded=True)
    cases = {
        "padded": padded,
        "prompt": masked.Case(batch=1, seq=8, capacity=16),
        "behind": masked.Case(batch=1, seq=4, past=9, capacity=16),
    }
    for name, value in {"PADDED": padded, "BLOCK_CASES": cases, "IMPL": "hf", "BLOCKS": Schedule(rounds=1)}.items():
        monkeypatch.setattr(masked, name, value)


def test_masked_times_blocks_and_models(small_cases, whole, capsys):
    masked.report(whole.bfloat16())
    rows = printed(capsys)
    assert [bool(row["ratio"]) for row in rows] == [True, True, False, True, True, True, True]
    assert all(float(row["us"]) > 0 for row in rows)


@pytest.mark.parametrize("ignored", [("start",), ("kv", "past")], ids=["padding", "cache"])
def test_masked_gives_a_wrong_block_no_figure(ignored, small_cases, whole, monkeypatch, capsys):
    real = Block.forward

    def forward(block, x, **keywords):
        is_timed = block.stages["attention"] == masked.IMPL
        return real(block, x, **{key: value for key, value in keywords.items() if not (is_timed and key in ignored)})

    monkeypatch.setattr(Block, "forward", forward)
    with pytest.raises(SystemExit, match="No figure"):
        masked.report(whole.bfloat16())
    assert not printed(capsys)


def test_masked_gives_a_model_that_ignores_its_mask_no_figure(small_cases, whole, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "read_on_host", lambda *arguments: kernels.Layout())
    with pytest.raises(SystemExit, match="GPT2Model"):
        masked.report(whole.bfloat16())
    assert len(printed(capsys)) == len(masked.BLOCK_CASES)
