import threading

import huggingface_hub
import pytest

from gpt2block.job import Refusal
from gpt2block.models import locate


@pytest.fixture
def silent_hub(monkeypatch):
    """An empty cache, and a hub that never answers."""
    over = threading.Event()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *args, **keywords: over.wait())
    monkeypatch.setattr(locate, "PATIENCE", 0.01)
    yield
    over.set()


def test_auto_falls_back_with_a_notice(silent_hub, caplog):
    assert locate.pretrained_or_random(None).name == "random"
    assert "weights are random" in caplog.text


def test_a_named_model_never_falls_back(silent_hub):
    with pytest.raises(Refusal, match="cannot be downloaded"):
        locate.named(locate.PRETRAINED, None)


def test_a_cached_model_needs_no_hub(silent_hub, save_model, monkeypatch):
    folder, _ = save_model()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: str(folder / file))
    model = locate.pretrained_or_random(None)
    assert (model.name, model.folder) == (locate.PRETRAINED, folder)


def test_a_short_model_gives_its_last_block_and_no_later_one(save_model):
    folder, _ = save_model()
    model = locate.named(str(folder), None)
    assert (model.name, model.layer) == (folder.name, 2)
    with pytest.raises(Refusal, match="from 0 to 2"):
        locate.named(str(folder), 3)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('{"model_type": "llama"}', "llama"),
        ('{"model_type": "gpt2", "n_embd": "wide"}', "n_embd"),
        ("[]", "model_type"),
        ("{", "config.json"),
    ],
)
def test_a_wrong_config_is_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(Refusal, match=named):
        locate.named(str(tmp_path), None)
