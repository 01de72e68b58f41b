import pytest
import torch
from tokenizers import ByteLevelBPETokenizer

from gpt2block.models import locate
from gpt2block.whole import load


@pytest.fixture
def small_random(monkeypatch):
    """Shrinks `model=random`, which then has no tokenizer."""
    for name, size in {"LAYERS": 2, "POSITIONS": 48, "GPT2_VOCABULARY": 300}.items():
        monkeypatch.setattr(load, name, size)
    monkeypatch.setattr(load, "pretrained_tokenizer", lambda: None)
    return locate.random_model(32, 2)


@pytest.fixture
def whole(small_random):
    return load.load_model(small_random, torch.Generator().manual_seed(0))


@pytest.fixture
def folder(whole, tmp_path):
    """`whole` as a checkpoint, with a tokenizer of single bytes."""
    whole.save_pretrained(tmp_path / "tiny")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], vocab_size=256, show_progress=False)
    tokenizer.save(str(tmp_path / "tiny/tokenizer.json"))
    return tmp_path / "tiny"
