import pytest
import torch
from tokenizers import Tokenizer

from gpt2block.core.errors import UsageError
from gpt2block.models import blocks
from gpt2block.models.blocks import load
from gpt2block.models.checkpoints import locate


def load_from(folder, layer=2, batch=2, seq=40):
    return load(locate.named(str(folder), layer), batch, seq, torch.Generator().manual_seed(0))[:2]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 48},
        {"scale_attn_weights": False, "layer_norm_epsilon": 0.1},
    ],
)
def test_block_and_input_are_the_models_own(settings, save_model, make_job, run_here):
    folder, model = save_model(**settings)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(blocks.TEXT.read_text(encoding="utf-8")).ids[:40]
    with torch.no_grad():
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    block, x = load_from(folder, layer=1)
    torch.testing.assert_close(x[:1], states[1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(block(x[:1]), states[2], atol=1e-4, rtol=1e-4)
    assert not torch.equal(x[0], x[1])
    assert run_here(make_job("eager", model=locate.named(str(folder), 1)))["eager"].verdict == "pass"


def test_another_activation_is_refused_by_name(save_model, make_job, run_here):
    folder, _ = save_model(activation_function="relu")
    run = run_here(make_job("eager", model=locate.named(str(folder), None)))["eager"]
    assert run.verdict == "unsupported"
    assert "relu" in run.reason


def test_an_unknown_activation_is_refused_by_name(save_model):
    folder, _ = save_model()
    (folder / "config.json").write_text('{"n_head": 2, "activation_function": "swiglu"}')
    with pytest.raises(UsageError, match="activation_function=swiglu"):
        load_from(folder)


def test_a_long_row_takes_several_windows(save_model):
    folder, _ = save_model()
    _, windows = load_from(folder, batch=3, seq=40)
    _, row = load_from(folder, batch=1, seq=100)
    torch.testing.assert_close(row[0], windows.flatten(0, 1)[:100])


def test_without_a_tokenizer_the_tokens_are_random_and_that_is_said(save_model, caplog):
    folder, _ = save_model()
    (folder / "tokenizer.json").unlink()
    assert load_from(folder)[1].shape == (2, 40, 32)
    assert "random tokens" in caplog.text


def test_vocab_and_merges_stand_for_a_tokenizer(save_model):
    folder, _ = save_model()
    _, expected = load_from(folder)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert torch.equal(load_from(folder)[1], expected)


@pytest.mark.parametrize(("has_tokenizer", "said"), [(True, "GPT-2's tokens"), (False, "random tokens")])
def test_the_padding_of_a_vocabulary_is_never_looked_up(has_tokenizer, said, save_model, tmp_path, monkeypatch, caplog):
    folder, model = save_model()
    _, of_text = load_from(folder)
    words = torch.cat([model.transformer.wte.weight.repeat(168, 1)[:50257], torch.full((47, 32), torch.nan)])
    torch.save(model.state_dict() | {"transformer.wte.weight": words}, folder / "padded.pt")
    moved = (folder / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    monkeypatch.setattr(blocks, "pretrained_tokenizer", lambda: moved if has_tokenizer else None)
    _, x = load_from(folder / "padded.pt", batch=100)
    assert x.isfinite().all()
    assert torch.allclose(x[:2], of_text, atol=1e-4) == has_tokenizer
    assert said in caplog.text
    assert "50304 embeddings" in caplog.text


def test_one_block_alone_gets_a_random_input_and_that_is_said(save_model, caplog):
    folder, model = save_model()
    torch.save(model.transformer.h[1].state_dict(), folder / "block.pt")
    block, x = load_from(folder / "block.pt", layer=None)
    torch.testing.assert_close(block.state_dict(), model.transformer.h[1].state_dict(), atol=0, rtol=0)
    assert x.shape == (2, 40, 32)
    assert "no embeddings" in caplog.text


def test_one_block_alone_cannot_be_scaled_by_its_index(save_model):
    folder, model = save_model(scale_attn_by_inverse_layer_idx=True)
    torch.save(model.transformer.h[1].state_dict(), folder / "block.pt")
    with pytest.raises(UsageError, match="scale_attn_by_inverse_layer_idx"):
        load_from(folder / "block.pt", layer=None)


def test_the_kind_of_input_is_told(save_model):
    folder, _ = save_model()
    kinds = [load(locate.named(str(folder), 0), 1, 4, torch.Generator())[2]]
    (folder / "tokenizer.json").unlink()
    kinds.append(load(locate.named(str(folder), 0), 1, 4, torch.Generator())[2])
    assert kinds == ["text", "random tokens"]
