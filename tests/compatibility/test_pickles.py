"""A patched model that the release pickled, with `torch.save(model)`, is still a patched model."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Block

import gpt2block
from tests.compatibility.commands import STORED

PICKLES = STORED / "pickles"
LOGITS = torch.load(PICKLES / "logits.pt")
IDS = LOGITS["ids"]


@pytest.fixture(params=["uncalled", "called", "options"])
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return torch.load(PICKLES / f"{name}.pt", weights_only=False)


@pytest.fixture
def stock_calls(monkeypatch):
    """Grows whenever Hugging Face's own MLP runs. A hook would make the blocks fall back."""
    calls, forward = [], GPT2MLP.forward

    def counted(self, x):
        calls.append(self)
        return forward(self, x)

    monkeypatch.setattr(GPT2MLP, "forward", counted)
    return calls


def assert_gives(logits, expected):
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_it_runs_the_kernels_and_gives_the_same_logits(model, name, stock_calls):
    assert_gives(model(IDS, use_cache=False).logits, LOGITS[name])
    text = model.generate(IDS, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    assert_gives(text.logits[0], LOGITS[name][:, -1])
    assert_gives(text.logits[1], model(text.sequences[:, :-1], use_cache=False).logits[:, -1])
    assert not stock_calls


@torch.no_grad()
def test_it_can_be_copied_and_pickled_again(model, name, stock_calls):
    model(IDS)
    torch.save(model, saved := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert_gives(other(IDS).logits, LOGITS[name])
    assert not stock_calls


def test_it_falls_back_for_gradients(model, stock_calls):
    with warnings.catch_warnings(action="ignore"):
        logits = model(IDS).logits
    assert logits.requires_grad and stock_calls
    assert_gives(logits, LOGITS["stock"])


@torch.no_grad()
def test_it_can_be_unpatched_without_a_trace(model, stock_calls):
    assert gpt2block.unpatch(model) is model
    assert {type(block) for block in model.transformer.h} == {GPT2Block}
    assert b"gpt2block" not in pickle.dumps(model)
    assert_gives(model(IDS).logits, LOGITS["stock"])
    assert stock_calls


@torch.no_grad()
def test_patching_again_replaces_the_choice(model, stock_calls):
    assert_gives(gpt2block.patch(model, impl="eager")(IDS).logits, LOGITS["stock"])
    assert not stock_calls
    assert b"gpt2block" not in pickle.dumps(gpt2block.unpatch(model))


@pytest.mark.gpu
@torch.no_grad()
def test_it_runs_on_a_card(stock_calls):
    model = torch.load(PICKLES / "called.pt", weights_only=False, map_location="cuda")
    assert_gives(model(IDS.cuda()).logits, LOGITS["called"])
    assert not stock_calls
