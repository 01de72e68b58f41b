import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2Model

from gpt2block.cli.main import main
from gpt2block.core.errors import UsageError
from gpt2block.families.gpt2 import GPT2Architecture
from gpt2block.models.checkpoints import locate


@pytest.fixture
def lone_file(tmp_path):
    """Weights with no config beside them."""

    def save(**sizes):
        model = GPT2Model(GPT2Config(n_layer=2, n_positions=8, vocab_size=8, bos_token_id=0, eos_token_id=0, **sizes))
        save_file(model.state_dict(), tmp_path / "tuned.safetensors")
        return tmp_path / "tuned.safetensors"

    return save


def test_a_short_model_gives_its_last_block_and_no_later_one(save_model, capsys):
    folder, _ = save_model()
    model = locate.named(str(folder), None)
    assert (model.name, model.layer) == (folder.name, 2)
    assert main([f"model={folder}", "layer=12", "gpu=cpu"]) == 2
    assert "layer=12" in (said := capsys.readouterr().err)
    assert "from 0 to 2" in said


def test_a_file_of_some_blocks_offers_those(save_model):
    folder, model = save_model()
    torch.save({key: value for key, value in model.state_dict().items() if ".h.1." in key}, folder / "part.pt")
    assert locate.named(str(folder / "part.pt"), None).layer == 1
    with pytest.raises(UsageError, match=r"Choose from 1\."):
        locate.named(str(folder / "part.pt"), 0)


def test_without_a_config_the_sizes_are_read_and_the_assumed_heads_are_said(lone_file, caplog):
    model = locate.named(str(lone_file(n_embd=128, n_head=4, n_inner=96)), None)
    assert (model.name, model.layer, model.architecture) == ("tuned.safetensors", 1, GPT2Architecture(128, 2, 96))
    assert "Assuming n_head=2" in caplog.text


@pytest.mark.parametrize("key", ["n_head", "num_attention_heads"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_heads_that_cannot_be_assumed_come_from_a_partial_config(key, encoding, lone_file, caplog):
    file = lone_file(n_embd=48, n_head=3)
    with pytest.raises(UsageError, match="number of heads"):
        locate.named(str(file), None)
    file.with_name("config.json").write_text(json.dumps({key: 3}), encoding=encoding)
    assert locate.named(str(file), None).architecture == GPT2Architecture(48, 3)
    assert "Assuming" not in caplog.text


def test_safetensors_and_a_described_pickle_are_located_without_pytorch(lone_file, save_model):
    folder, _ = save_model()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    program = (
        "import sys; from gpt2block.models.checkpoints import locate; "
        "print([locate.named(path, None).layer for path in sys.argv[1:]], 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, lone_file(n_embd=64, n_head=1), folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert done.stdout == "[1, 2] False\n"


def test_a_setting_that_changes_only_rounding_is_said(save_model, caplog):
    folder, _ = save_model(reorder_and_upcast_attn=True)
    locate.named(str(folder), None)
    assert "reorder_and_upcast_attn" in caplog.text


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('{"model_type": "mistral"}', "mistral"),
        ('{"model_type": "llama"}', "hidden_size"),
        ('{"n_embd": "wide"}', "n_embd"),
        ('{"n_layer": 1, "n_embd": 32, "n_head": 5}', "n_head=5"),
        ('{"n_head": true}', "n_head=True in its config.json. Make that a whole number above 0"),
        ('{"n_layer": 2.0}', "n_layer=2.0"),
        ('{"n_inner": 0}', "n_inner=0"),
        ('{"layer_norm_epsilon": "1e-5"}', "layer_norm_epsilon"),
        ('{"layer_norm_epsilon": NaN}', "layer_norm_epsilon=nan"),
        ('{"layer_norm_epsilon": Infinity}', "layer_norm_epsilon=inf"),
        ('{"scale_attn_weights": "false"}', "scale_attn_weights"),
        ('{"scale_attn_weights": 1}', "scale_attn_weights=1"),
        ('{"add_cross_attention": true}', "add_cross_attention"),
        ('{"pruned_heads": {"0": [1]}}', "pruned_heads"),
        ('{"quantization_config": {"bits": 4}}', "quantization_config"),
        ('{"auto_map": {"AutoModel": "own.Model"}}', "auto_map"),
        ("[]", "model_type"),
        ("{", "config.json"),
    ],
)
def test_a_wrong_config_is_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UsageError, match=named):
        locate.named(str(tmp_path), None)


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(UsageError, match="does not exist"):
        locate.named("out/ckpt.pt", None)
