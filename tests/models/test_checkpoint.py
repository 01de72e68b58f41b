"""Each way of saving a model gives the same block and input. Each kind of damage is named."""

import argparse
import json
import re

import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file

from gpt2block.core.errors import UsageError
from gpt2block.models.blocks import load
from gpt2block.models.checkpoints import locate

MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
MODEL_ARGS = {"n_layer": 3, "n_head": 2, "n_embd": 32, "block_size": 40, "vocab_size": 300, "bias": True, "dropout": 0}


def load_from(path):
    return load(locate.named(str(path), 1), 2, 40, torch.Generator().manual_seed(0))[:2]


@pytest.fixture
def saved(save_model):
    """A folder with a config and a tokenizer but no weights, and a model whose values fp16 and bf16 hold exactly."""
    folder, model = save_model()
    (folder / "model.safetensors").unlink()
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(torch.randint_like(parameter, -100, 100) / 256)
    return folder, model


def state_of(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def assert_same(path, folder, model):
    block, x = load_from(path)
    (reference := folder / "reference").mkdir()
    model.save_pretrained(reference)
    (reference / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    expected_block, expected_x = load_from(reference)
    torch.testing.assert_close(block.state_dict(), model.transformer.h[1].state_dict(), atol=0, rtol=0)
    assert torch.equal(x, expected_x)
    assert torch.equal(block(x), expected_block(expected_x))


def write(file, content, **options):
    (save_file if file.suffix == ".safetensors" else torch.save)(content, file, **options)
    return file


def renamed(old, new):
    return lambda folder, state: write(folder / "w.pt", {key.replace(old, new): t for key, t in state.items()})


def cast(dtype):
    return lambda folder, state: write(folder / "model.safetensors", {key: t.to(dtype) for key, t in state.items()})


def sharded(stem, suffix, give):
    def save(folder, state):
        names = [f"{stem}-0000{n}-of-00002{suffix}" for n in (1, 2)]
        places = {key: names[n % 2] for n, key in enumerate(state)}
        for name in names:
            write(folder / name, {key: t for key, t in state.items() if places[key] == name})
        if give != "folder with no index":
            (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
        return folder / {"index": f"{stem}{suffix}.index.json", "shard": names[1]}.get(give, "")

    return save


def with_masks(folder, state):
    masks = {
        "transformer.h.1.attn.bias": torch.ones(1, 1, 40, 40).bool(),
        "transformer.h.1.attn.masked_bias": torch.ones(()),
    }
    return write(folder / "pytorch_model.bin", state | masks).parent


def from_trainer(folder, state):
    write(folder / "training_args.bin", argparse.Namespace())
    write(folder / "optimizer.pt", {"state": {}})
    return write(folder / "final.pt", state).parent


def linked(folder, state):
    (folder / "model.safetensors").symlink_to(write(folder.parent / "blob.safetensors", state))
    return folder / "model.safetensors"


def nanogpt(folder, state, **model_args):
    (folder / "config.json").unlink(missing_ok=True)
    weights = {f"_orig_mod.{key}": t.T.contiguous() if key.endswith(MATRICES) else t for key, t in state.items()}
    rest = {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "best_val_loss": torch.tensor(3.1), "iter_num": 9}
    return write(folder / "ckpt.pt", {"model": weights, "model_args": MODEL_ARGS | model_args, **rest})


FORMS = {
    "no prefix": renamed("transformer.", ""),
    "module": renamed("transformer.", "module.transformer."),
    "module and _orig_mod": renamed("transformer.", "module._orig_mod.transformer."),
    "one compiled block": renamed("h.1.", "h.1._orig_mod."),
    "a prefix of the user's": renamed("transformer.", "policy.gpt."),
    "masks": with_masks,
    "fp16": cast(torch.float16),
    "bf16": cast(torch.bfloat16),
    "sharded safetensors": sharded("model", ".safetensors", "folder"),
    "sharded bin": sharded("pytorch_model", ".bin", "folder"),
    "shards with no index": sharded("model", ".safetensors", "folder with no index"),
    "an index": sharded("model", ".safetensors", "index"),
    "one shard": sharded("pytorch_model", ".bin", "shard"),
    "old pickle": lambda folder, state: write(folder / "w.bin", state, _use_new_zipfile_serialization=False),
    "nested": lambda folder, state: write(folder / "last.ckpt", {"epoch": 3, "state_dict": state}),
    "the config": lambda folder, state: write(folder / "w.pth", state).with_name("config.json"),
    "Trainer's folder": from_trainer,
    "a link": linked,
    "nanoGPT": nanogpt,
    "nanoGPT's folder": lambda folder, state: nanogpt(folder, state).parent,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_weights_and_result(form, saved):
    folder, model = saved
    assert_same(FORMS[form](folder, state_of(model)), folder, model)


def test_embeddings_that_were_dropped_as_tied_are_found(saved):
    folder, model = saved
    safetensors.torch.save_model(model, str(folder / "model.safetensors"))
    assert_same(folder, folder, model)


def test_nanogpt_without_biases_passes_and_its_differences_are_said(saved, make_job, run_here, caplog):
    folder, model = saved
    file = nanogpt(folder, {key: t for key, t in state_of(model).items() if not key.endswith(".bias")}, bias=False)
    for key, parameter in model.named_parameters():
        if key.endswith(".bias"):
            parameter.zero_()
    assert_same(file, folder, model)
    assert "erf GELU" in caplog.text
    assert locate.named(str(file), None).gelu_substituted
    assert "no biases" in caplog.text
    assert run_here(make_job("eager", model=locate.named(str(file), None)))["eager"].verdict == "pass"


def changed(key, tensor=None):
    """Without a tensor, the key is removed."""

    def save(folder, state):
        tensors = state | {f"transformer.{key}": tensor}
        return write(folder / "model.safetensors", {k: t for k, t in tensors.items() if t is not None})

    return save


def holding(content):
    def save(folder, state):
        (folder / "model.safetensors").write_bytes(content)
        return folder

    return save


def truncated(name, **options):
    def save(folder, state):
        (folder / name).write_bytes(write(folder / name, state, **options).read_bytes()[:-5000])
        return folder

    return save


def lost_shard(folder, state):
    sharded("model", ".safetensors", "shard")(folder, state).unlink()
    return folder


def two_checkpoints(folder, state):
    for name in ("a.pt", "b.pt"):
        write(folder / name, state)
    return folder


def other_heads(folder, state):
    file = nanogpt(folder, state)
    (folder / "config.json").write_text('{"n_head": 4}')
    return file


def gpt1(folder, state):
    names = {"transformer.wte.weight": "transformer.tokens_embed.weight", "transformer.wpe.weight": "positions"}
    return write(folder / "w.pt", {names.get(key, key): t for key, t in state.items()})


FAULTS = {
    "no tensor h.1.mlp.c_fc.bias": changed("h.1.mlp.c_fc.bias"),
    "no tensor h.0.attn.c_attn.weight": changed("h.0.attn.c_attn.weight"),
    "no tensor wpe.weight": changed("wpe.weight"),
    "h.0.ln_1.bias of shape (1,)": changed("h.0.ln_1.bias", torch.ones(1)),
    "h.1.mlp.c_fc.weight of shape (128, 32)": changed("h.1.mlp.c_fc.weight", torch.ones(128, 32)),
    "h.0.attn.c_attn.weight of shape (64, 32)": changed("h.0.attn.c_attn.weight", torch.ones(64, 32)),
    "torch.int8": changed("h.1.attn.c_proj.weight", torch.ones(32, 32, dtype=torch.int8)),
    "h.1.attn.c_attn.lora_A": changed("h.1.attn.c_attn.lora_A", torch.ones(4, 32)),
    "ln_1.bias twice": changed("h.1.module.ln_1.bias", torch.ones(32)),
    "tokens_embed.weight": gpt1,
    "model.safetensors cannot be read": truncated("model.safetensors"),
    "pytorch_model.bin cannot be read": truncated("pytorch_model.bin"),
    "old.pt cannot be read": truncated("old.pt", _use_new_zipfile_serialization=False),
    "is empty": holding(b""),
    "neither safetensors nor": holding(b"<!DOCTYPE html>"),
    "git lfs pull": holding(b"version https://git-lfs.github.com/spec/v1\n"),
    "lacks model-00002-of-00002.safetensors": lost_shard,
    "holds no weights": lambda folder, state: folder,
    "a.pt, b.pt": two_checkpoints,
    "ema.transformer.*, model.": lambda folder, state: write(folder / "w.pt", {"model": state, "ema": state}),
    "not GPT-2: it holds conv.weight": lambda folder, state: write(folder / "w.pt", {"conv.weight": torch.ones(3)}),
    "argparse.Namespace": lambda folder, state: write(folder / "w.pt", {"model": state, "args": argparse.Namespace()}),
    "pickle protocol": lambda folder, state: write(folder / "w.pt", state, pickle_protocol=4),
    "rope_base": lambda folder, state: nanogpt(folder, state, rope_base=10000),
    "n_head=2 in its model_args": other_heads,
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_fault_is_refused_by_name(named, saved):
    folder, model = saved
    path = FAULTS[named](folder, state_of(model))
    with pytest.raises(UsageError, match=re.escape(named)):
        load_from(path)


def test_a_pickle_runs_no_code(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    with pytest.raises(UsageError, match="only tensors and plain data"):
        load_from(write(tmp_path / "w.pt", {"hook": Opens()}))
    assert not (tmp_path / "opened").exists()
