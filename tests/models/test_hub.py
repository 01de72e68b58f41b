import shutil
import threading

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError

from gpt2block.core.errors import UsageError
from gpt2block.models.checkpoints import hub, locate


class NotOnTheHub(RemoteEntryNotFoundError):
    def __init__(self):
        """The real error needs an HTTP response."""


@pytest.fixture(autouse=True)
def as_a_new_command():
    locate.pretrained_folder.cache_clear()
    yield
    locate.pretrained_folder.cache_clear()


@pytest.fixture
def silent_hub(monkeypatch):
    """An empty cache, and a hub that never answers."""
    over = threading.Event()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *args, **keywords: over.wait())
    monkeypatch.setattr(hub, "PATIENCE", 0.01)
    yield
    over.set()


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Makes a folder the hub's only model, and gives the cache that its files arrive in."""

    def start(folder):
        cache = tmp_path / "cache"
        cache.mkdir()

        def download(name, file):
            if not (folder / file).exists():
                raise NotOnTheHub
            return shutil.copy(folder / file, cache)

        def cached(name, file):
            return str(cache / file) if (cache / file).exists() else None

        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *args, **keywords: None)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        return cache

    return start


def test_auto_falls_back_with_a_notice(silent_hub, caplog):
    assert locate.pretrained_or_random(None).name == "random"
    assert "(no answer in 0.01 s), so the weights are random" in caplog.text
    assert hub.pretrained_tokenizer() is None


def test_a_named_model_never_falls_back(silent_hub):
    with pytest.raises(UsageError, match="cannot be downloaded"):
        locate.named(hub.PRETRAINED, None)


def test_a_cached_model_needs_no_hub(silent_hub, save_model, monkeypatch):
    folder, _ = save_model()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: str(folder / file))
    model = locate.pretrained_or_random(None)
    assert (model.name, model.folder) == (hub.PRETRAINED, folder)
    assert hub.pretrained_tokenizer() == folder / "tokenizer.json"


def test_shards_are_downloaded_and_a_lost_one_again(save_model, serve):
    folder, model = save_model()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="80KB")
    cache = serve(folder)
    assert locate.named("some/model", None).folder == cache
    next(cache.glob("model-00002-*")).unlink()
    locate.named("some/model", None)
    assert {file.name for file in cache.glob("model*")} == {file.name for file in folder.glob("model*")}


def test_a_pickle_is_downloaded_only_if_there_are_no_safetensors(save_model, serve):
    folder, model = save_model()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    cache = serve(folder)
    locate.named("some/model", None)
    assert not (cache / "pytorch_model.bin").exists()
    for place in (folder, cache):
        (place / "model.safetensors").unlink()
    locate.named("some/model", None)
    assert (cache / "pytorch_model.bin").exists()


def test_another_kind_of_model_is_refused_before_its_weights_arrive(save_model, serve):
    folder, _ = save_model()
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    cache = serve(folder)
    with pytest.raises(UsageError, match="mistral"):
        locate.named("some/model", None)
    assert [file.name for file in cache.iterdir()] == ["config.json"]
