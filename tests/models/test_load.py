import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from gpt2block.job import Refusal
from gpt2block.models import locate
from gpt2block.models.load import TEXT, load


def load_from(folder, layer=2, batch=2, seq=40):
    return load(locate.named(str(folder), layer), batch, seq, torch.Generator().manual_seed(0))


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
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text(encoding="utf-8")).ids[:40]
    with torch.no_grad():
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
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


def rewrite(change):
    def damage(file):
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        change(tensors)
        save_file(tensors, file)

    return damage


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (rewrite(lambda tensors: tensors.pop("transformer.h.2.mlp.c_fc.bias")), "h.2.mlp.c_fc.bias"),
        (rewrite(lambda tensors: tensors.update({"transformer.h.0.ln_1.bias": torch.ones(1)})), "h.0.ln_1.bias"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "model.safetensors cannot be read"),
        (lambda file: file.unlink(), "holds no"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(damage, named, save_model):
    folder, _ = save_model()
    damage(folder / "model.safetensors")
    with pytest.raises(Refusal, match=named):
        load_from(folder)
