import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel

from gpt2block.models.blocks import TEXT
from tests.whole_models import folder, real_gpt2, small_random, whole  # noqa: F401 (fixtures)


@pytest.fixture
def save_model(tmp_path):
    """Saves a small GPT-2 with its tokenizer, and gives the folder and the model."""

    def save(**settings):
        torch.manual_seed(0)
        sizes = {"n_embd": 32, "n_head": 2, "n_layer": 3, "n_positions": 40, "vocab_size": 300}
        model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0, **settings))
        saved = tmp_path / "café (1), lr=0.1"
        model.eval().save_pretrained(saved)
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train([str(TEXT)], vocab_size=300, show_progress=False)
        tokenizer.save(str(saved / "tokenizer.json"))
        return saved, model

    return save
