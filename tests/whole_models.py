import pytest
import torch
from tokenizers import ByteLevelBPETokenizer

from gpt2block.core.errors import UsageError
from gpt2block.models import whole_model
from gpt2block.models.checkpoints import hub, locate


@pytest.fixture(scope="session")
def real_gpt2():
    """Downloaded if need be. The program gives the hub three seconds to answer, which a busy machine can miss."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "PATIENCE", 30)
        try:
            return locate.named(hub.PRETRAINED, 0)
        except UsageError as error:
            if "cannot be downloaded" not in str(error):
                raise
            pytest.skip(str(error))


@pytest.fixture
def small_random(monkeypatch):
    """Shrinks `model=random`, which then has no tokenizer."""
    for name, size in {"LAYERS": 2, "POSITIONS": 48, "GPT2_VOCABULARY": 300}.items():
        monkeypatch.setattr(whole_model, name, size)
    return locate.random_model(32, 2)


@pytest.fixture
def whole(small_random):
    return whole_model.load_model(small_random, torch.Generator().manual_seed(0))


@pytest.fixture
def folder(whole, tmp_path):
    """`whole` as a checkpoint, with a tokenizer of single bytes."""
    whole.save_pretrained(tmp_path / "tiny")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], vocab_size=256, show_progress=False)
    tokenizer.save(str(tmp_path / "tiny/tokenizer.json"))
    return tmp_path / "tiny"
